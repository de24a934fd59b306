"""Which of transformers' families the back end fuses whole: `python fuse_transformers.py [NAME…]`.

Each model is built from its default config on the meta device, so nothing is downloaded. Each kind
of layer that has a depthwise convolution is then explained alone.
"""

import contextlib
import importlib
import itertools
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch.nn import Conv1d, Module

import convsmith

# The defaults of these have no convolution.
SETTINGS = {
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "conv"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "conv"]},
    "lfm3": {"num_hidden_layers": 2, "layer_types": ["conv", "conv"]},
}


def is_depthwise(layer: Module) -> bool:
    return isinstance(layer, Conv1d) and layer.groups == layer.in_channels == layer.out_channels > 1


def families() -> list[str]:
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [
        file.parent.name
        for file in files
        if file.stem == f"modeling_{file.parent.name}"
        and re.search(r"Conv1d\b", text := file.read_text())
        and re.search(r"\bgroups=", text)
    ]


def models(family: str) -> Iterator[Module]:
    try:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    except ModuleNotFoundError as error:
        print(f"{family}: not tried, since it needs {error.name}")
        return
    for kind in vars(module).values():
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and kind.__module__ == module.__name__ and "For" not in kind.__name__:
            # Some classes are abstract, and some configs have no usable defaults.
            with contextlib.suppress(Exception), torch.device("meta"):
                model = kind(kind.config_class(**SETTINGS.get(family, {}))).eval()
                yield model


def explained(model: Module, path: str) -> list:
    """The nearest layer around the convolution that does more than pad, and takes a sequence."""
    names, conv = path.split("."), model.get_submodule(path)
    for depth in reversed(range(max(len(names) - 3, 0), len(names))):
        layer = model.get_submodule(".".join(names[:depth]))
        if len([*layer.children()]) == 1 and depth > 1 and "Short" not in type(layer).__name__:
            continue
        sizes = dict.fromkeys(
            [conv.in_channels, *(p.shape[1] for p in layer.parameters() if p.ndim > 1)]
        )
        shapes = [shape for n in [*sizes][:5] for shape in [(2, 37, n), (2, n, 37)]]
        for shape, more in itertools.product(shapes, [(), (None,), (None, None)]):
            arguments = torch.empty(shape, device="meta"), *more
            try:
                layer(*arguments)
            except Exception:
                continue
            return convsmith.explain(layer, *arguments)
    return []


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    verdicts = {}
    for family in sys.argv[1:] or families():
        found = {}
        for model in models(family):
            for path, layer in model.named_modules():
                owner = type(model.get_submodule(path.rpartition(".")[0]))
                if is_depthwise(layer) and owner not in found:
                    found[owner] = explained(model, path)
        if found:
            entries = {str(each): each for some in found.values() for each in some}
            verdicts[family] = all(found.values()) and all(e.is_whole for e in entries.values())
            verdict = "whole" if verdicts[family] else "not whole"
            print(
                f"{family}: {verdict if all(found.values()) else 'a layer cannot be called alone'}"
            )
            print(
                *(f"  {e.formula if e.is_whole else e}" for e in entries.values()),
                sep="\n",
                flush=True,
            )
    print(f"{sum(verdicts.values())} of {len(verdicts)} families are fused whole.")


if __name__ == "__main__":
    with torch.no_grad():
        main()
