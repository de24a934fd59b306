"""The templates for dense layers. `layer.py` has what they share.

The *gathered* image is the one that taps read: x, or dout in backward-data. The *produced* one is
the other, which backward-weight only reads. *Factors* are the weights.
A *term* is one gathered channel at one tap: a column of the weight, taken as a matrix.
A *phase* is the produced positions with one remainder modulo the stride, which meet the same taps.
Only backward-data has more than one.
A *run* is a part of a long sum that is added up alone, before it joins the total.
A *slice* is a range of the positions that backward-weight sums apart from the others.
"""
