"""The rules for ONNX's operators, one file to a family. Importing them fills the registry."""

from tcc.frontend.onnx.rules import (  # noqa: F401
    activations,
    attention,
    casts,
    constants,
    control,
    indexing,
    linear,
    normalization,
    pointwise,
    pooling,
    quantization,
    recurrent,
    reductions,
    resampling,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    softmax,
)
