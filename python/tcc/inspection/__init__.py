"""Looks inside a compilation: the passes, the kernels, and the machine's peak rates."""
