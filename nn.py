"""PyTorch modules. Importing this also registers every operator that an exported program names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .core.errors import InvalidTypeError, InvalidValueError
from .core.formula import CHANNELS
from .core.parser import parse
from .core.spec import DTYPES, MAX_EXTENT, Spec, truth, whole
from .ops import released  # noqa: F401  # It registers every operator.
from .ops.causal import causal_conv1d_fn
from .ops.fused import Fused, Results
from .ops.update import causal_conv1d_update
from .ops.watchers import whole_when_traced
from .runtime.requests import Activation, is_silu

__all__ = ["CausalConv1d"]
_OWN = ("weight", "bias", "activation", "dilation")


def _empty(shape: tuple[int, ...], device: Any, dtype: Any) -> Tensor:
    if dtype is not None and not any(dtype is getattr(torch, name) for name in DTYPES):
        raise InvalidTypeError(f"dtype is {dtype!r}; expected torch's {', '.join(DTYPES)}.")
    try:
        torch.empty(0, device=device)
    # PyTorch has a different error for each way in which a device can be wrong or missing.
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidValueError(
            f"device is {device!r}; expected one that PyTorch has here."
        ) from error
    return torch.empty(shape, device=device, dtype=dtype)


def _check_keywords(options: dict[str, Any], function: Callable[..., Any]) -> None:
    known = [name for name in inspect.signature(function).parameters if name not in _OWN]
    for name in options:
        if name in _OWN:
            raise InvalidTypeError(f"{name} is given; expected none, since the layer has its own.")
        if name not in known and "operands" not in known:
            raise InvalidTypeError(
                f"{name} is given; expected keywords among {', '.join(known[1:])}."
            )


class CausalConv1d(torch.nn.Module):
    """A causal depthwise convolution, with the parameters of `torch.nn.Conv1d(groups=channels)`.

    Args:
        channels: D, the channels of x. The weight is (D, 1, width), and the bias (D,).
        width: The number of taps, 1 to 128.
        bias: Whether it has a bias.
        activation: None, or "silu" (also spelt "swish").
        dilation: How many tokens lie from one tap to the next.
        device: Of the parameters.
        dtype: Of the parameters.
        fuse: A formula, or what `convsmith.fuse` made of one. Calls take its operands by keyword.
        parameters: Those operands `name[d]` that the layer owns, each with its initial value.

    Example:
        >>> layer = convsmith.nn.CausalConv1d(8, 4, activation="silu")
        >>> layer(torch.randn(2, 8, 5)).shape
        torch.Size([2, 8, 5])
        >>> layer.step(torch.randn(2, 8), layer.new_state(2)).shape
        torch.Size([2, 8])
    """

    # Also for layers that were pickled before there were formulas.
    fused: Fused | None = None
    initial_values: Mapping[str, float] = MappingProxyType({})

    def __init__(
        self,
        channels: int,
        width: int,
        bias: bool = True,
        activation: Activation = None,
        dilation: int = 1,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        fuse: str | Fused | None = None,
        parameters: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        if is_silu(activation) and fuse is not None:
            raise InvalidValueError(
                f"activation is {activation!r}; expected None beside fuse, whose formula says it."
            )
        self.fused = fuse if fuse is None or isinstance(fuse, Fused) else Fused(fuse)
        spec = Spec.of("forward", width=width, dilation=dilation)
        self.channels, self.width = whole("channels", channels, 1, MAX_EXTENT), spec.width
        self.activation, self.dilation = activation, spec.dilation
        self.weight = torch.nn.Parameter(_empty((self.channels, 1, self.width), device, dtype))
        biased = truth("bias", bias)
        self.bias = torch.nn.Parameter(self.weight.new_empty(self.channels)) if biased else None
        given = {} if parameters is None else parameters
        if not isinstance(given, Mapping) or not all(isinstance(v, Real) for v in given.values()):
            raise InvalidTypeError(f"parameters is {given!r}; expected a dict of numbers by name.")
        self.initial_values = dict(given)
        operands = parse(self.fused.formula).operands if self.fused else ()
        for name in self.initial_values:
            if name not in (o.label for o in operands if o.axes == CHANNELS) or hasattr(self, name):
                raise InvalidValueError(
                    f"parameters has {name!r}; expected an operand name[d] of the formula, whose "
                    "name is no attribute of a layer."
                )
            self.register_parameter(name, torch.nn.Parameter(self.weight.new_empty(self.channels)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The distribution that `torch.nn.Conv1d` starts from."""
        for name, parameter in self.named_parameters():
            if name in self.initial_values:
                torch.nn.init.constant_(parameter, self.initial_values[name])
            else:
                torch.nn.init.uniform_(parameter, -(self.width**-0.5), self.width**-0.5)

    def forward(self, x: Tensor, **options: Any) -> Results | tuple[Results, Tensor]:
        """Convolve whole sequences.

        Args:
            x: (B, channels, L).
            **options: The keywords of `causal_conv1d_fn`, and a formula's operands.

        Returns:
            What `causal_conv1d_fn` or the formula does: as a rule, one tensor like x.
        """
        return self._call(causal_conv1d_fn if self.fused is None else self.fused, [x], options)

    def _call(
        self, function: Callable[..., Results], inputs: list[Tensor], options: dict[str, Any]
    ) -> Results:
        own = {name: getattr(self, name) for name in self.initial_values}
        own |= {"activation": self.activation} if self.fused is None else {}
        try:
            return function(
                *inputs, self.weight.squeeze(1), self.bias, dilation=self.dilation, **own, **options
            )
        except TypeError:
            _check_keywords(options, function)
            raise

    def new_state(self, batch: int) -> Tensor:
        """Zeros of (batch, channels, H): the state of `batch` sequences that have not begun."""
        return self.weight.new_zeros(
            whole_when_traced("batch", batch, 0), self.channels, (self.width - 1) * self.dilation
        )

    def step(self, x: Tensor, state: Tensor, **options: Any) -> Results:
        """A decode step, with no gradient.

        Args:
            x: (B, channels), or (B, channels, L).
            state: (B, channels, H), as `new_state` gives. It changes in place.
            **options: The keywords of `causal_conv1d_update`, and a formula's operands.

        Returns:
            A tensor like x, or a formula's tuple of results.
        """
        return self._call(
            causal_conv1d_update if self.fused is None else self.fused.update, [x, state], options
        )

    def extra_repr(self) -> str:
        options = f"activation={self.activation!r}, dilation={self.dilation}"
        options += f", fuse={self.fused.formula!r}" if self.fused else ""
        return f"{self.channels}, {self.width}, bias={self.bias is not None}, {options}"
