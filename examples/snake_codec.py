"""A depthwise codec's decoder, shaped like SNAC's, under the back end: `python snake_codec.py`.

No layer knows of convsmith. It prints how many times as fast the back end makes each part.
"""

import torch
from time_models import race, share
from torch import nn

import convsmith


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, channels, 1) + 0.5)

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


def block(channels, dilation):
    conv = nn.Conv1d(
        channels, channels, 7, padding=3 * dilation, dilation=dilation, groups=channels
    )
    return nn.Sequential(Snake(channels), conv, Snake(channels))


class Residual(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.block, self.mix = block(channels, dilation), nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        return x + self.mix(self.block(x))


def decoder(channels=768):
    layers = []
    for stride in (8, 8, 4, 2):
        wider = nn.ConvTranspose1d(channels, channels // 2, 2 * stride, stride, stride // 2)
        layers += [Snake(channels), wider, *(Residual(channels // 2, n) for n in (1, 3, 9))]
        channels //= 2
    return nn.Sequential(*layers, Snake(channels), nn.Conv1d(channels, 1, 7, padding=3), nn.Tanh())


@torch.no_grad()
def main():
    parts = {
        "Three Snake blocks": (nn.Sequential(*(block(96, n) for n in (1, 3, 9))), (1, 96, 12_000)),
        "The whole decoder": (decoder(), (1, 768, 47)),
    }
    print(convsmith.explain(block(96, 3), torch.randn(1, 96, 100))[0])
    print("| | Convolution | Over eager | Over `torch.compile` |\n|---|---|---|---|")
    for name, (model, shape) in parts.items():
        x = torch.randn(shape)
        forms = model, torch.compile(model), torch.compile(model, backend="convsmith")
        torch.testing.assert_close(forms[2](x), model(x), rtol=1e-3, atol=1e-3)
        eager, inductor, ours = (lambda form=form, x=x: form(x) for form in forms)
        print(f"| {name} | {share(eager)} | {race(eager, ours)} | {race(inductor, ours)} |")


if __name__ == "__main__":
    main()
