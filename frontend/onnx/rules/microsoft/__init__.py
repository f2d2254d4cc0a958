"""The operators that ONNX Runtime adds to ONNX. Its optimiser, its quantiser and its model builder write them."""
