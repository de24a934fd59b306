"""`torch.compile(backend="convsmith")`: formulas that are found in Dynamo's graphs.

`anchors` finds a depthwise convolution, `region` grows a formula around it, `limits` cuts that back
to what is provably the same, and `rewrite` puts one call of `convsmith.fuse` in its place.
Nodes compare by their order in the graph.
"""
