"""Attention, masks and experts for a model that is being traced, in place of the library's.

Those take short cuts for one token or for no padding, each of which would need an entry of its own.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedConfig, masking_utils
from transformers.integrations import moe, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_ONE_AT_A_TIME = threading.RLock()  # the library's tables are shared among threads


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Puts the model in eval mode, with attention that is written in PyTorch. Afterwards all is as it was."""
    with _ONE_AT_A_TIME, torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            for table in (vars(module), module._modules, module._buffers):
                stack.callback(_restore, table, dict(table))
            module.training = False
        for config in _configs(model):
            if config._attn_implementation not in ("sdpa", "eager", None):
                plain = "sdpa" if model._supports_sdpa else "eager"
                stack.enter_context(patch.object(config, "_attn_implementation_internal", plain))
        yield


def _restore(table: dict[str, Any], before: dict[str, Any]) -> None:
    for name in table.keys() - before.keys():
        del table[name]
    table.update(before)


@contextmanager
def substituted(model: Any, windows: set[int | None] | None = None) -> Iterator[None]:
    """Has the model use the functions of this file.

    An eager run gives `windows`, to collect those of its masks. It keeps its own experts, since ours would be copied.
    """
    experts = windows is None
    with ExitStack() as stack:
        for config in _configs(model) if experts else ():
            stack.enter_context(patch.object(config, "_experts_implementation_internal", "batched_mm", create=True))
        for table, name, ours in (
            (ALL_ATTENTION_FUNCTIONS, "sdpa", _attention),
            (masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, "sdpa", partial(_mask, windows)),
            (masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, "eager", partial(_additive_mask, windows)),
            *[(moe.ALL_EXPERTS_FUNCTIONS, "batched_mm", _experts)] * experts,
        ):
            stack.enter_context(patch.dict(table._local_mapping, {name: _in_this_thread(ours, table[name])}))
        # This one is in no table: each model imports it.
        usual = getattr(masking_utils, name := "create_recurrent_attention_mask")
        for file in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            if getattr(file, name, None) is usual:
                stack.enter_context(patch.object(file, name, _in_this_thread(_recurrent_mask, usual)))
        yield


def _configs(model: Any) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def _in_this_thread(ours: Any, usual: Any) -> Callable[..., Any]:
    """Another thread may be running a model meanwhile."""
    thread = threading.get_ident()
    return lambda *args, **kwargs: (ours if threading.get_ident() == thread else usual)(*args, **kwargs)


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Grouped heads stay grouped."""
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if args or kwargs.get("softcap") is not None or (attention_mask is None and is_causal):
        return sdpa_attention.sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)
    if (bias := kwargs.get("position_bias")) is not None:
        attention_mask = sdpa_attention.create_position_bias_mask(bias, attention_mask, False, query, key)
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, kwargs.get("dropout", 0), scale=kwargs.get("scaling"), enable_gqa=True
    )
    return result.transpose(1, 2).contiguous(), None


def _mask(windows: set[int | None] | None, *, attention_mask: Any = None, **kwargs: Any) -> Any:
    """The padding is a slice, where the library gathers it with indices that would each be checked."""
    if windows is not None:
        windows.add(kwargs.get("local_size"))
    if attention_mask is None and kwargs.get("allow_is_bidirectional_skip") and kwargs.get("local_size") is None:
        return None
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = masking_utils.sdpa_mask(**kwargs)
    if attention_mask is None:
        return mask
    length, offset = kwargs["kv_length"], kwargs.get("kv_offset", 0)
    padding: Any = masking_utils.prepare_padding_mask(attention_mask, length, offset)
    return mask & padding.narrow(1, offset, length)[:, None, None].bool()


def _additive_mask(windows: set[int | None] | None, *, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Any:
    if (mask := _mask(windows, **kwargs)) is None:
        return None
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), torch.finfo(dtype).min)


def _recurrent_mask(config: Any, inputs_embeds: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
    """The library takes a lone token to be no padding, but here it may be one of a prompt."""
    if attention_mask is None or attention_mask.ndim != 2:
        return None
    count = inputs_embeds.shape[1]
    return attention_mask.narrow(1, attention_mask.shape[1] - count, count)


def _experts(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Each token meets only the experts that it chose. The product reads them where they lie."""
    chosen = top_k_index.flatten()

    def project(x: Any, name: str) -> Any:
        weights = getattr(experts, name) if experts.is_transposed else getattr(experts, name).mT
        y = torch.bmm(x[:, None].to(weights.dtype), weights.index_select(0, chosen))[:, 0].to(x.dtype)
        return y + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else y

    x = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
    x = experts._apply_gate(project(x, "gate_up_proj")) if experts.has_gate else experts.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if experts.has_post_expert_norm:
        x = experts._apply_post_expert_norm(x, chosen)
    return (x.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
