"""Runs a model on fake tensors, and builds the IR from the operators that it calls."""
