"""The race between tcc, eager PyTorch and three other engines. Run it with `python -m benchmarks.race`."""
