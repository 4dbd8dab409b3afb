"""The program in memory: its graph, weights, sizes and calling convention."""
