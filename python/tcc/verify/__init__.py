"""Checks that a compiled module computes what its model does, and finds the cause where it does not."""
