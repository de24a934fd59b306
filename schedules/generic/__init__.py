"""The schedule for any definition and any call. It knows blocks and axes, and no convolution.

    store the blocks that `plan.py` picks, each after those that it reads
    take the sums over tokens in fixed chunks, and add up the chunks
    write the outputs

Each of those is a *sweep*: a parallel loop nest, which blocks of one shape share. It takes the
channel axis in vectors, so a block's index logic is paid once for each vector. `lanes.py` says what
a device supplies.
"""
