"""The maths of each operation, as TensorIR blocks, and nothing else. Private.

`convolution.py` has the formula. The other files say which samples it sees, and where results go.
"""
