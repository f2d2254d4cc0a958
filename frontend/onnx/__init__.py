"""Imports ONNX models onto the graph IR. Nothing here needs torch."""
