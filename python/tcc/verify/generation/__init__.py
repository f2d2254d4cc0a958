"""Holds a generator to its original: the logits of each step, for the same tokens."""
