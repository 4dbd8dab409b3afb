"""The kernels. Each is a frozen dataclass that describes one piece of work, and emits the code for it."""
