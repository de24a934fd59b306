"""`patch`, `served` and `unpatch`."""

from __future__ import annotations

import logging

from torch.nn import Module

from ..core.errors import InvalidTypeError, InvalidValueError
from . import _depthwise, _transformers


def _modules(model: Module) -> dict[str, Module]:
    if not isinstance(model, Module):
        raise InvalidTypeError(f"model is {type(model).__name__}; expected a torch.nn.Module.")
    return dict(model.named_modules())


def patch(model: Module) -> int:
    """Serve a model's depthwise convolutions with convsmith. Its state dict does not change.

    Args:
        model: A transformers model, or any module with a depthwise `torch.nn.Conv1d`.

    Returns:
        The number of layers that are now served.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(8, 8, 3, groups=8))
        >>> convsmith.patch(model)
        1
    """
    modules = _modules(model)
    mixers = [module for module in modules.values() if _transformers.calls_functions(module)]
    # A mixer reads its layer's weight, and convolves through transformers' functions.
    inside_mixers = {child for mixer in mixers for child in mixer.children()}
    plain = {
        path or "the model": layer
        for path, layer in modules.items()
        if _depthwise.is_depthwise(layer) and layer not in inside_mixers
    }
    if not mixers and not plain:
        raise InvalidValueError(
            f"model is a {type(model).__name__} with nothing to patch; expected a depthwise "
            "torch.nn.Conv1d, or layers that call transformers' causal_conv1d_fn."
        )
    for mixer in mixers:
        _transformers.serve(mixer)
    count = len(mixers)
    for path, layer in plain.items():
        if reason := _depthwise.why_not(layer):
            logging.getLogger("convsmith").warning("convsmith leaves %s alone: %s.", path, reason)
        else:
            _depthwise.serve(layer)
            count += 1
    return count


def served(model: Module) -> list[str]:
    """Which layers `patch` has routed, and convsmith serves on the device where they now are.

    Args:
        model: Any module.

    Returns:
        Their names, as `model.named_modules()` has them.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(8, 8, 3, groups=8))
        >>> convsmith.patch(model), convsmith.served(model)
        (1, ['0'])
    """
    return [
        path
        for path, module in _modules(model).items()
        if _transformers.is_served(module)
        or (_depthwise.is_served(module) and not _depthwise.why_not(module))
    ]


def unpatch(model: Module) -> None:
    """Undo `patch`.

    Args:
        model: Any module. One that is not patched stays as it is.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(8, 8, 3, groups=8))
        >>> convsmith.patch(model), convsmith.unpatch(model), convsmith.served(model)
        (1, None, [])
    """
    for module in _modules(model).values():
        _transformers.restore(module)
        _depthwise.restore(module)
