"""The convolutions of any transformers model, read from its layers, for `--model`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..core.errors import InvalidValueError
from ..core.presets import Layer, Model
from . import _depthwise, _transformers


def _without_weights(path: Path, settings: dict[str, Any]) -> torch.nn.Module:
    """Only transformers' own classes are used: no code that came with the model is run."""
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise InvalidValueError(
            f"{path} has model_type {kind!r}; expected one that transformers "
            f"{transformers.__version__} knows."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_json_file(path)
        with torch.device("meta"):
            model: torch.nn.Module = transformers.AutoModel.from_config(config)
    except Exception as error:
        raise InvalidValueError(f"transformers cannot build the model of {path}: {error}") from None
    return model


def _layers_of(owner: torch.nn.Module) -> Iterator[Layer]:
    """The kernels that a module calls itself, once it is patched."""
    calls_functions = _transformers.calls_functions(owner)
    if calls_functions and hasattr(owner, "static_weight"):
        yield Layer(len(owner.get_parameter("static_weight")), fuse=_transformers.DYNAMIC.formula)
    for child in owner.children():
        if _depthwise.is_depthwise(child):
            formula = None if calls_functions else _depthwise.formula_of(child)
            yield Layer(child.kernel_size[0], child.dilation[0], formula)


def read_model(path: Path, settings: dict[str, Any]) -> Model:
    """The widest of its depthwise layers stands for the model."""
    model = _without_weights(path, settings)
    layers = [layer for layer in model.modules() if _depthwise.is_depthwise(layer)]
    if not layers:
        raise InvalidValueError(
            f"{path} has model_type {settings['model_type']!r}, and that model has no depthwise "
            "convolution; expected one that `convsmith.patch` serves."
        )
    widest = max(layers, key=lambda layer: layer.in_channels)
    owner = next(module for module in model.modules() if widest in module.children())
    return Model(
        settings["model_type"],
        widest.in_channels,
        widest.kernel_size[0],
        silu=getattr(owner, "activation", None) in ("silu", "swish"),
        bias=widest.bias is not None,
        layers=tuple(
            dict.fromkeys(layer for each in model.modules() for layer in _layers_of(each))
        ),
    )
