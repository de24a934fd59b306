"""The interface of Dao-AILab's causal-conv1d 1.7, served by convsmith."""

from .causal_conv1d_interface import *  # noqa: F403
from .causal_conv1d_interface import __all__ as __all__

__version__ = "1.7.0+convsmith"
