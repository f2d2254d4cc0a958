"""Captures models and maps their operators to the graph IR. No other layer knows a framework's operator names."""
