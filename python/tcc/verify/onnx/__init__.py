"""Verification of ONNX models, against an engine that runs them."""
