"""Attention, masks and experts for a model that is being traced, in place of the library's.

Those take short cuts for one token or for no padding, each of which would need an entry of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from transformers import PreTrainedConfig, masking_utils
from transformers.integrations.sdpa_attention import create_position_bias_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextmanager
def prepared(model: Any) -> Iterator[None]:
    """Puts the model in eval mode, with the functions of this file. Afterwards all is as it was."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for module in model.modules():
            if module.training:
                stack.callback(setattr, module, "training", True)
                module.training = False
        configs = {id(x): x for m in model.modules() if isinstance(x := getattr(m, "config", 0), PreTrainedConfig)}
        for config in configs.values():
            if config._attn_implementation not in ("sdpa", "eager", None):
                plain = "sdpa" if model._supports_sdpa else "eager"
                stack.enter_context(patch.object(config, "_attn_implementation_internal", plain))
            stack.enter_context(patch.object(config, "_experts_implementation_internal", "batched_mm", create=True))
        masks = {"sdpa": _mask, "eager": _additive_mask}
        stack.enter_context(patch.dict(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, masks))
        attention = _attention(ALL_ATTENTION_FUNCTIONS["sdpa"])
        stack.enter_context(patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=attention))
        yield


def _attention(usual: Callable[..., Any]) -> Callable[..., Any]:
    def attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(query, FakeTensor) or attention_mask is None or args or kwargs.get("softcap") is not None:
            return usual(module, query, key, value, attention_mask, *args, **kwargs)
        if (bias := kwargs.get("position_bias")) is not None:
            attention_mask = create_position_bias_mask(bias, attention_mask, False, query, key)
        result = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attention_mask, kwargs.get("dropout", 0), scale=kwargs.get("scaling"), enable_gqa=True
        )
        return result.transpose(1, 2).contiguous(), None

    return attention


def _mask(*, attention_mask: Any = None, **kwargs: Any) -> Any:
    """The padding is a slice, where the library gathers it with indices that would each be checked."""
    if not isinstance(torch.empty(0), FakeTensor):
        return masking_utils.sdpa_mask(attention_mask=attention_mask, **kwargs)
    if attention_mask is None and kwargs.get("allow_is_bidirectional_skip") and kwargs.get("local_size") is None:
        return None
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = masking_utils.sdpa_mask(**kwargs)
    if attention_mask is None:
        return mask
    length, offset = kwargs["kv_length"], kwargs.get("kv_offset", 0)
    padding: Any = masking_utils.prepare_padding_mask(attention_mask, length, offset)
    return mask & padding.narrow(1, offset, length)[:, None, None].bool()


def _additive_mask(*, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Any:
    mask = _mask(**kwargs | {"allow_is_causal_skip": False})
    if mask is None:
        return None
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), torch.finfo(dtype).min)
