"""Opens the objects in which PyTorch's engines keep a layer's weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tcc.frontend.aten.table import Refusal


@dataclass(frozen=True)
class Weight:
    """Real tensors. Scales and zero points broadcast to the codes, which are floats if there are no scales."""

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bias: Tensor | None = None

    def steps(self) -> Tensor:
        codes = self.codes.to(torch.int32)
        return (codes if self.zeros is None else codes - self.zeros.to(torch.int32)).to(torch.float32)

    def real(self) -> Tensor:
        return self.codes if self.scales is None else self.steps() * self.scales


def opened(weight: Tensor, bias: Tensor | None = None) -> Weight:
    with _disable_current_modes():
        if not weight.is_quantized:
            return Weight(weight, bias=bias)
        if weight.qscheme() == torch.per_channel_affine_float_qparams or weight.element_size() != 1:
            raise Refusal("zero points that are not integers, or codes of more than 8 bits")
        codes, shape = weight.int_repr(), [1] * weight.dim()
        if weight.qscheme() == torch.per_tensor_affine:
            scales, zeros = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
        else:
            scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            shape[weight.q_per_channel_axis()] = -1
        zeros = zeros.to(codes.dtype).view(shape)
        return Weight(codes, scales.float().view(shape), zeros if zeros.any() else None, bias)


def linear_weight(packed: Any) -> Weight:
    with _disable_current_modes():
        return opened(*packed.__getstate__()[0])


def conv_weight(packed: Any) -> Weight:
    with _disable_current_modes():
        return opened(*packed.unpack())


def cell_weights(packed: Any) -> tuple[list[Weight], bool]:
    """Those for the input and for the hidden state, and whether activations keep to 7 bits."""
    with _disable_current_modes():
        kind, _, _, flags, layers = packed.__getstate__()[0]
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise Refusal(f"weights of the kind {kind}")
    return list(map(linear_weight, layers)), any(flags)


def embedding_table(packed: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A byte for each code, and for each row the scale and what is added after it."""
    with _disable_current_modes():
        table = torch.ops.quantized.embedding_bag_unpack(packed)
        codes, scales = table.int_repr(), table.q_per_channel_scales().float()
        offsets = -table.q_per_channel_zero_points() * scales
        if table.dtype == torch.quint4x2:
            scales, offsets = scales.half().float(), offsets.half().float()  # as the engine keeps them
            codes = torch.stack([codes & 15, codes >> 4], -1).reshape(table.shape)
        return codes, scales[:, None], offsets[:, None]
