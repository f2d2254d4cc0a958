"""Turns every form of PyTorch model into one stream of ATen calls."""
