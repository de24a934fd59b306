"""Whole-model times, with convsmith against stock, at real width with random weights.

Run it with `python examples/time_models.py [NAME ...]`. It prints a Markdown table, in which the
back end is set against plain `torch.compile`.
"""

import copy
import statistics
import sys
import time
from functools import partial

import torch
import transformers

import convsmith

LAYERS, PROMPT, FRAMES = 2, 64, 250
# Rounds go on until a ratio's standard error is this small, or its seconds are spent.
ERROR, SECONDS, LEAST_ROUNDS = 0.01, 6, 10
COMMON = {"vocab_size": 1024, "num_hidden_layers": LAYERS}
CONFIGS = {
    "Mamba-130m": transformers.MambaConfig(hidden_size=768, **COMMON),
    "LFM2-350M": transformers.Lfm2Config(
        hidden_size=1024,
        intermediate_size=6656,
        num_attention_heads=16,
        layer_types=["conv", "full_attention"],
        **COMMON,
    ),
    "Qwen3.5-0.8B": transformers.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        layer_types=["linear_attention", "full_attention"],
        **COMMON,
    ),
    "Conformer": transformers.Wav2Vec2ConformerConfig(
        hidden_size=512,
        intermediate_size=2048,
        num_attention_heads=8,
        position_embeddings_type="rotary",
        layerdrop=0.0,
        **COMMON,
    ),
}


def build(config, dtype):
    """The model and its input."""
    if isinstance(config, transformers.Wav2Vec2ConformerConfig):
        encoder = transformers.AutoModel.from_config(config, dtype=dtype).encoder
        return encoder, torch.randn(1, FRAMES, config.hidden_size, dtype=dtype)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model, torch.randint(config.vocab_size, (1, PROMPT))


def phases(model, inputs):
    """A prefill, a training step and, for a language model, a decode step."""
    prefill = torch.no_grad()(lambda: model.eval()(inputs))

    def train():
        model.zero_grad()
        model.train()(inputs)[0].float().mean().backward()

    if inputs.is_floating_point():
        return {"Prefill": prefill, "Training step": train}
    output = prefill()
    cache = {name: output[name] for name in ("cache_params", "past_key_values") if name in output}
    decode = torch.no_grad()(lambda: model(inputs[:, -1:], **cache))
    return {"Prefill": prefill, "Decode step": decode, "Training step": train}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(stock, patched):
    """Each round is stock, patched, patched, stock, which cancels both drift and order."""
    stock(), patched()
    ratios, times, deadline = [], [], time.monotonic() + SECONDS
    while True:
        a, b, c, d = map(seconds, (stock, patched, patched, stock))
        ratios.append((a + d) / (b + c))
        times += [b, c]
        if len(ratios) >= LEAST_ROUNDS:
            low, middle, high = statistics.quantiles(ratios)
            error = 0.93 * (high - low) / len(ratios) ** 0.5  # That of a median.
            if error < ERROR or time.monotonic() > deadline:
                return f"{middle:.2f} ± {error:.2f} ({statistics.median(times) * 1e3:.1f} ms)"


def share(call):
    """How much of a stock call's time its depthwise convolutions take."""
    with torch.profiler.profile(record_shapes=True) as profile:
        total = sum(seconds(call) for _ in range(5))
    names = ("aten::convolution", "aten::convolution_backward")
    events = [each for each in profile.events() if each.name in names]
    weights = [each.input_shapes[1 + each.name.endswith("backward")] for each in events]
    spent = sum(each.cpu_time_total for each, w in zip(events, weights, strict=True) if w[1] == 1)
    return f"{spent / total / 1e6:.0%}"


def main():
    print("| Model | Phase | Convolution | `patch` | Back end |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or CONFIGS:
        stock, inputs = build(CONFIGS[name], torch.float32)
        patched = copy.deepcopy(stock)
        convsmith.patch(patched)
        torch.compiler.reset()
        compiled = [torch.compile(stock, backend=each) for each in ("inductor", "convsmith")]
        before, after = phases(stock, inputs), phases(patched, inputs)
        prefills = [torch.no_grad()(partial(model, inputs)) for model in compiled]
        for phase, call in before.items():
            cells = [share(call), race(call, after[phase])]
            cells.append(race(*prefills) if phase == "Prefill" else "")
            print(f"| {name} | {phase} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
