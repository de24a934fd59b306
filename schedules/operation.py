"""What every operation gives its templates and the host function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from ..tracing.program import Program
from ..tracing.values import Value


class Operation(ABC):
    """Holds a call's tensors, and reads the definition's blocks for the templates."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.spec = program.spec

    @abstractmethod
    def check(self) -> None:
        """On the host: end the call with an error if its sizes or indices are wrong."""

    @property
    def overrides(self) -> Mapping[str, Callable[..., Value]]:
        """Materialized blocks that the unscheduled kernel computes by these functions instead."""
        return {}
