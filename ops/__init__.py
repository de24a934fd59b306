"""PyTorch, as one adapter over the runtime's operations. Private.

Start at `functions.py`, which has a call's way to its kernel.
"""
