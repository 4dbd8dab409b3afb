"""What frostfold notes on nodes."""

#: In a node's custom metadata: the packed kernel that `frostfold.load` puts in the place of an `aten.linear`.
AT_LOAD = "frostfold_kernel"

#: In a layer's custom metadata: `frostfold.load` may give it a low-precision kernel. For int8, this holds its levels.
MARK = "frostfold_precision"
