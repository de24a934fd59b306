"""Private. Installed drop-ins import `whole` from here."""

from .core.spec import whole

__all__ = ["whole"]
