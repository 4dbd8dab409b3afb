"""Turns Python into machine code for this processor, and runs it on threads. The only code that knows llvmlite."""
