"""Groups of nodes that a backend can take over."""
