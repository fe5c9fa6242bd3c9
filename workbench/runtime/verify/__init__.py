"""Judging a kernel: test inputs, the reference with its error bounds, and the comparison."""
