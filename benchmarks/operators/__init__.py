"""The reference workloads, checked and timed against eager PyTorch one operator at a time."""
