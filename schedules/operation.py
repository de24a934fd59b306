"""What every operation gives its templates and the host function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from ..tracing.program import Program
from ..tracing.statements import Variable
from ..tracing.values import Value


class Operation(ABC):
    """Holds a call's tensors, and reads the definition's blocks for the templates."""

    may_decline = False
    # The optional tensors that most calls lack. Code without them can be much leaner.
    options: tuple[str, ...] = ()

    def __init__(self, program: Program) -> None:
        self.program = program
        self.spec = program.spec
        # On the host: whether the template has left the call to the generic schedule.
        self.is_declined: Variable | None = None
        # Faster ways to evaluate some blocks, as functions of their indices.
        self.shortcuts: Mapping[str, Callable[..., Value]] = {}
        # Blocks that have another value than the definition's where no host has checked a call.
        self.overrides: Mapping[str, Callable[..., Value]] = {}

    @abstractmethod
    def check(self) -> None:
        """On the host: end the call with an error if its sizes or indices are wrong."""

    def decline(self) -> None:
        """On the host: leave this call to the generic schedule."""
        assert self.is_declined
        self.may_decline = True
        self.is_declined.set(1)
