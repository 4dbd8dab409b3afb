"""What kernels are described with: sizes, views of buffers, and elementwise expressions."""
