"""The native engine: runs regions of a CPU program as machine code that it generates itself.

    graph -> regions -> kernels -> fusion -> object code -> buffer plan -> one native call for each region

`native/` turns Python into machine code and runs it. `plan/` describes tensors and elementwise work. `kernels/` has a
file for each family of kernels, and `lowering/` says which kernels compute each op.
"""
