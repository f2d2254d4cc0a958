"""Real torch tensors as numpy arrays, and torch's dtypes as the IR's."""

from typing import Any

import numpy as np
import torch

from tcc.frontend.aten.table import Refusal
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.errors import TccError

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}


def ir_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Refusal(str(dtype).removeprefix("torch."))
    return _DTYPES[dtype]


def part_dtype(tensor: torch.Tensor) -> DType:
    """Of each part, for a complex tensor."""
    return ir_dtype(tensor.dtype.to_real() if tensor.dtype in (torch.complex64, torch.complex128) else tensor.dtype)


def pair_layout(tensor: torch.Tensor) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
    """The shape, strides and offset of the real numbers in a tensor."""
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if tensor.dtype.is_complex:
        return (*shape, 2), (*(2 * step for step in strides), 1), 2 * offset
    return shape, strides, offset


def check_plain(tensor: torch.Tensor) -> None:
    """Refuses a tensor that is anything but strided numbers of a known dtype."""
    part_dtype(tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Refusal("a nested tensor" if tensor.is_nested else f"the layout {tensor.layout}")


def to_array(tensor: torch.Tensor, may_share: bool = False) -> np.ndarray:
    """A dense row-major copy. With `may_share`, it is the tensor's own memory, read-only, if that is so laid out."""
    dtype = part_dtype(tensor)
    tensor = tensor.detach().cpu().resolve_neg()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = tensor.view(torch.int16) if dtype is DType.BFLOAT16 else tensor
    if dtype is DType.BOOL:
        return np.array(bits.numpy().view(np.uint8) != 0, order="C")  # any byte but 0 is true
    array = (bits.numpy() if may_share and bits.is_contiguous() else bits.numpy().copy(order="C")).view(dtype.numpy)
    array.flags.writeable = not may_share
    return array


def from_array(array: np.ndarray) -> torch.Tensor:
    """A copy in this machine's byte order, with its axes in the same order in memory."""
    if array.dtype.name in ("complex64", "complex128"):
        return torch.from_numpy(np.array(array, array.dtype.name, order="K"))
    if array.dtype.name not in {dtype.value for dtype in DType}:
        raise TccError(
            f"an example input is a numpy array of {array.dtype}, which tcc does not compute with.\n"
            "Convert it to the model's dtype with .astype."
        )
    copy = np.array(array, dtype := DType(array.dtype.name).numpy, order="K").view(dtype)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same elements of memory in the same arrangement."""
    signs = tensor.is_neg(), tensor.is_conj()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), signs


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors have a byte in common."""
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    ours, theirs = a.untyped_storage(), b.untyped_storage()
    if not -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes():
        return False
    return np.shares_memory(_addresses(a), _addresses(b))


def overlaps_array(tensor: torch.Tensor, array: np.ndarray) -> bool:
    return tensor.is_cpu and bool(tensor.numel()) and np.may_share_memory(_addresses(tensor), array)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    axes = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    reach = 0
    for stride, size in axes if tensor.numel() else ():
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
            "typestr": f"|V{tensor.element_size()}",
            "version": 3,
        }


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, which may be a device's and so must never be read."""
    return np.asarray(_Memory(tensor))
