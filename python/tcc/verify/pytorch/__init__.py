"""Verification of PyTorch models, against eager."""
