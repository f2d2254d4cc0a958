"""Code saved in version 1 of the format takes a bool's byte to be 0 or 1, so its inputs are brought to that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcc.calls.runner import Runner
from tcc.calls.tensors import NUMPY, common_kind


def needs_tidy_bools(manifest: dict[str, Any]) -> bool:
    return not manifest["any_byte_is_true"] and any(spec["dtype"] == "bool" for spec in manifest["inputs"])


class TidyingRunner(Runner):
    def run(self, tensors: Sequence[Any], out: Sequence[Any] | None = None) -> list[Any]:
        specs = self._manifest["inputs"]
        return super().run(list(map(_tidy, tensors, specs)) if len(tensors) == len(specs) else tensors, out)


def _tidy(tensor: Any, spec: dict[str, Any]) -> Any:
    if spec["dtype"] != "bool":
        return tensor
    kind: Any
    kind, (adopted,) = common_kind([tensor], [spec["name"]])
    if (layout := kind.layout(adopted)).dtype != "bool" or layout.device != "cpu":
        return tensor
    codes = kind.as_array(adopted).view(np.uint8)
    if codes.max(initial=0) <= 1:
        return tensor
    if spec["is_updated"]:
        if layout.is_writable:
            np.minimum(codes, 1, out=codes)
        return tensor
    distinct = codes[*(slice(None if stride else 1) for stride in codes.strides), ...]
    truths = np.asarray(distinct != 0)
    return np.broadcast_to(truths, codes.shape) if kind is NUMPY else kind.from_array(truths).expand(codes.shape)
