"""transformers' LFM2 convolution layer, with its two gates and its convolution as one kernel."""

import copy

import torch
import transformers
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv, apply_mask_to_padding_states

import convsmith

gated = convsmith.fuse("c * conv(b * x)")


class FusedShortConv(Lfm2ShortConv):
    def forward(self, hidden_states, cache=None, attention_mask=None, seq_idx=None, **others):
        if any(others.get(name) is not None for name in ("cu_seqlens", "cu_seq_lens_q")):
            raise ValueError("Sequences are packed by offsets; expected seq_idx.")
        hidden_states = apply_mask_to_padding_states(hidden_states, attention_mask)
        # Three slices of one projection, which the kernel reads where they lie.
        b, c, x = self.in_proj(hidden_states).mT.chunk(3, dim=1)
        weight, bias, layer = self.conv.weight.squeeze(1), self.conv.bias, self.layer_idx
        state = None if cache is None else cache.get_conv_state(layer)
        # The update has no gradient.
        decoding = state is not None and x.shape[2] == 1 and not x.requires_grad
        if decoding and not cache.is_recording_past(layer):
            cache.increase_count(layer, 0)
            y = gated.update(x, state, weight, bias, b=b, c=c)
        else:
            past = None if state is None else state.clone()
            y = gated(x, weight, bias, seq_idx, past, b=b, c=c)
            if cache is not None:
                self.remember(cache, b, x)
        return self.out_proj(y.mT)

    def remember(self, cache, b, x):
        """The cache wants b * x. Unless it may be rolled back, the last few tokens will do."""
        width, layer = self.conv_kernel_size, self.layer_idx
        start = 0 if cache.is_recording_past(layer) else max(x.shape[2] - width, 0)
        cache.update_conv_state(b[..., start:] * x[..., start:], layer, conv_kernel_size=width)
        cache.layers[layer].cumulative_length_linear.add_(start)


def fuse_layers(model):
    for module in model.modules():
        if type(module) is Lfm2ShortConv:
            module.__class__ = FusedShortConv
    return model


def main():
    torch.manual_seed(0)
    config = transformers.Lfm2Config(
        vocab_size=64,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention", "conv"],
        conv_bias=True,
        initializer_range=0.3,
    )
    stock = transformers.Lfm2ForCausalLM(config)
    models = fuse_layers(copy.deepcopy(stock)), stock
    tokens = torch.randint(64, (2, 14))

    def in_pieces(model):
        """A prompt, a continuation, then one token at a time."""
        cache, logits = transformers.DynamicCache(config=config), []
        for piece in tokens.split([8, 3, 1, 1, 1], dim=1):
            logits.append(model(piece, past_key_values=cache).logits)
        return torch.cat(logits, dim=1)

    def gradients(model):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    with torch.no_grad():
        torch.testing.assert_close(*map(in_pieces, models), rtol=1e-4, atol=1e-4)
    print("prefill and decode match the stock layer")
    torch.testing.assert_close(*map(gradients, models), rtol=1e-4, atol=1e-4)
    print("gradients match the stock layer")


if __name__ == "__main__":
    main()
