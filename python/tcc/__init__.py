"""tcc compiles PyTorch and ONNX models to fast C.

Names are imported on first use, so that loading a saved module needs neither torch nor the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tcc.compiler import compile, compile_methods
    from tcc.frontend.pytorch.decompositions.custom import define_operator
    from tcc.generation.compiling import compile_generator
    from tcc.generation.generator import Generator
    from tcc.loading import load
    from tcc.module import Module
    from tcc.relay_ir.errors import TccError, UnsupportedOpError
    from tcc.verify.models import verify_model, verify_script_model, verify_trace_model

__version__ = "0.1.0"
__all__ = [
    "Generator",
    "Module",
    "TccError",
    "UnsupportedOpError",
    "compile",
    "compile_generator",
    "compile_methods",
    "define_operator",
    "load",
    "verify_model",
    "verify_script_model",
    "verify_trace_model",
]

_HOMES = {
    "Generator": "tcc.generation.generator",
    "Module": "tcc.module",
    "TccError": "tcc.relay_ir.errors",
    "UnsupportedOpError": "tcc.relay_ir.errors",
    "compile": "tcc.compiler",
    "compile_generator": "tcc.generation.compiling",
    "compile_methods": "tcc.compiler",
    "define_operator": "tcc.frontend.pytorch.decompositions.custom",
    "load": "tcc.loading",
    "verify_model": "tcc.verify.models",
    "verify_script_model": "tcc.verify.models",
    "verify_trace_model": "tcc.verify.models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tcc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
