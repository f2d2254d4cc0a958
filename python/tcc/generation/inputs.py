"""Reads the ids, features and masks that a caller gives, as tensors, arrays or lists, into checked arrays."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tcc.calls.tensors import numpy_dtype
from tcc.relay_ir.errors import TccError


class Prompt(NamedTuple):
    """What the decoder starts from."""

    ids: np.ndarray
    mask: np.ndarray
    source: list[np.ndarray]
    """The arguments of the encoder, if there is one."""

    def positions(self) -> np.ndarray:
        return (self.mask.cumsum(1) - 1) * self.mask


def unpadded(ids: np.ndarray, source: list[np.ndarray]) -> Prompt:
    return Prompt(ids, np.ones_like(ids), source)


def converter(given: Any, device: str | None = None) -> Callable[[np.ndarray], Any]:
    """Makes results of the same kind as this input, by default on its device. With none, tensors if torch is in use."""
    if given is None and (torch := sys.modules.get("torch")):
        return torch.from_numpy
    if not _is_tensor(given):
        return np.asarray
    return lambda array: sys.modules["torch"].from_numpy(array).to(device or given.device)


def _is_tensor(given: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(given, torch.Tensor)


def as_array(name: str, given: Any) -> np.ndarray:
    if _is_tensor(given):
        return (given.float() if given.is_floating_point() else given).numpy(force=True)
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise TccError(
            f"the rows of {name} differ in length.\nPad them, and pass an attention_mask with 0 for the padding."
        ) from error
    if array.dtype.kind in "OSU":
        raise TccError(
            f"{name} is a {type(given).__name__}, and not numbers.\n"
            "Pass a tensor, an array or lists. For what a tokenizer returns, write generate(**encoded)."
        )
    return array


def read_ids(name: str, given: Any, vocabulary: int | None, max_length: int | None) -> np.ndarray:
    ids = as_array(name, given)
    if not ids.size:
        raise TccError(f"{name} is empty.\nPass at least one token, such as the one that starts a text.")
    if ids.dtype.kind not in "iu":
        raise TccError(f"{name} has the dtype {ids.dtype}.\nPass token ids, which are integers.")
    if ids.ndim != 2:
        raise TccError(f"{name} has the shape {ids.shape}.\nPass [batch, tokens], as in [[1, 2, 3]] for one text.")
    if max_length is not None and ids.shape[1] > max_length:
        raise TccError(
            f"{name} has {ids.shape[1]} tokens, but this generator's max_length is {max_length}.\n"
            "Shorten it, or compile with a greater max_length if the model allows one."
        )
    check_ids(name, ids, vocabulary)
    return ids.astype(np.int64)


def check_ids(name: str, ids: np.ndarray, vocabulary: int | None) -> None:
    if len(outside := ids[(ids < 0) | (ids >= (vocabulary or np.inf))]):
        size = f" of {vocabulary}" if vocabulary else ""
        raise TccError(
            f"{name} has the id {outside[0]}, which is outside the vocabulary{size}.\nUse the model's own tokenizer."
        )


def read_mask(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    if given is None:
        return np.ones(shape, np.int64)
    mask = as_array("attention_mask", given)
    if mask.shape != shape:
        raise TccError(f"attention_mask has the shape {mask.shape}.\nPass one of the shape {shape}, as the input has.")
    if not ((mask == 0) | (mask == 1)).all():
        raise TccError("attention_mask holds more than 0 and 1.\nPass 1 for each token, and 0 for padding.")
    if not mask.any(1).all():
        raise TccError("attention_mask hides a whole row, which leaves its prompt empty.\nLeave that row out.")
    return mask.astype(np.int64)


def read_source(specs: list[dict[str, Any]], given: Any, mask: Any) -> list[np.ndarray]:
    """The arguments of an encoder with these inputs. Its entry checks their sizes."""
    name, dtype = specs[0]["name"], numpy_dtype(specs[0]["dtype"])
    main = read_ids(name, given, None, None) if dtype.kind == "i" else as_array(name, given)
    if main.ndim != len(specs[0]["shape"]) or not main.size:
        raise TccError(
            f"{name} has the shape {main.shape}.\n"
            f"Pass what the model's processor gives, which has {len(specs[0]['shape'])} axes with the batch first."
        )
    masks = [read_mask(mask, main.shape[:2]).astype(numpy_dtype(spec["dtype"])) for spec in specs[1:]]
    return [np.ascontiguousarray(main, dtype), *masks]
