"""What each command does and prints. Private."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["building", "checking", "config", "kits", "plots", "tables", "tuning"]

if TYPE_CHECKING:
    from . import building, checking, config, kits, plots, tables, tuning
else:

    def __getattr__(name: str) -> object:
        """Each is imported on first use, so that `--help` is quick."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
