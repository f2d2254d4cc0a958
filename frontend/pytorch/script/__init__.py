"""Performs TorchScript as ordinary torch calls."""
