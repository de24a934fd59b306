"""A GPU's stand-in: a PTX interpreter, what it counts, and a model of the time. Private."""
