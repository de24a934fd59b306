"""What the templates take each definition to be. `tracing/assumptions.py` does the checking.

If a build says that a block does not match, a template would have ignored the change. Teach the
templates the new block, and then describe it here.
"""
