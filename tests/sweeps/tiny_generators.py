"""Every architecture of transformers that generates, shrunk from its default configuration and given random weights."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

WINDOW, VOCABULARY = 4, 96
_MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
ARCHITECTURES = {name: kind for kind, each in _MAPPINGS.items() for name in each.values()}
"""The kind of each class."""

_DEPTH = r"(num_|n_)?(\w*coder_|speech_encoder_|hidden_|transformer_)?(layers?|blocks)"
# The first pattern that matches the whole name of an integer setting gives its value.
_SIZES = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"(sliding_)?window(_size)?|attention_(chunk|window)_size|sliding_window_size|index_topk": WINDOW,
    r"\w*chunk_size|block_size": 8,
    r"\w*max_(position|source_position|target_position|seq_len|\w+_position_embedding|context)\w*|n_positions": 64,
    r"mamba_(n_|num_)heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm": 64,
    r"index(er)?_n_heads": 32,  # with few, tokens would tie at a score of zero
    r"\w*(key_value|kv|linear_num_key)_heads|kv_n_heads": 2,
    r"\w*heads|n_head|num_heads_\w+": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"qk_head_dim|index_head_dim": 16,
    r"\w*head_(dim|size)|d_kv|d_head|kv_channels": 8,
    r"\w*_rank|\w*state_size|\w*d_state|hidden_size_per_layer_input": 8,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner|d_inner|dff|feed_forward_size|ff_dim)\w*": 48,
    r"\w*(hidden_(size|dim)|d_model|n_embd|emb(ed|edding|ed_proj)?_dim|embedding_size)\w*|lru_width": 32,
    r"\w*(experts_per_tok\w*|top_k\w*|moe_topk|moe_k|selected_experts)": 2,
    r"\w*shared_experts?|\w*n_groups?|topk_group|mamba_ngroups|first_k_dense_replace|num_dense_layers": 1,
    r"\w*experts|zero_expert_num": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# What a default configuration leaves open, or what no rule above can tell.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4, "hc_lowrank": 8}
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 97},
    "mimi": {"upsample_groups": 32, "num_filters": 4, "codebook_size": 8},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots3_note_text": {"swa_head_dim": 16, "swa_qk_nope_head_dim": 8, "swa_q_lora_rank": 8, "swa_kv_lora_rank": 8},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}},
    "gemma3n_text": {"intermediate_size": 48},
    "gemma3n_vision": {"architecture": "test_resnet", "vocab_offset": VOCABULARY},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_pool_size": 16,
        "index_num_heads": 1,
    },
    "led": {"attention_window": WINDOW},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 16},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "moonshine_streaming": {"num_key_value_heads": 4},
    **{f"{each}_text": _INDEXER | {"indexer_compress_ratio": 2} for each in ("qwen4", "qwen4_moe", "qwen4_exp")},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "speecht5": {"conv_dim": [8] * 7},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": [1] * 7},
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "wav2vec2": {"conv_dim": [8] * 7},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}
_PAIRS = {"encoder-decoder": "bert", "speech-encoder-decoder": "wav2vec2"}


def tiny_config(kind, **settings):
    if kind.model_type in _PAIRS:
        parts = (tiny_config(transformers.CONFIG_MAPPING[each]) for each in (_PAIRS[kind.model_type], "bert"))
        return kind.from_encoder_decoder_configs(*parts)
    default = kind()
    stated = set(inspect.signature(kind.__init__).parameters)
    given = {name: x for name, x in vars(default).items() if name in stated}
    depths = {name: x for name, x in given.items() if type(x) is int and re.fullmatch(_DEPTH, name)}
    lists = {name: x for name, x in given.items() if type(x) in (list, tuple) and len(x) in depths.values()}
    lists = {name: x for name, x in lists.items() if len(x) == max(depths.values())}
    # One layer of each kind, and at least two.
    firsts = sorted({repr(row): n for n, row in reversed(list(enumerate(zip(*lists.values(), strict=True))))}.values())
    kept = firsts[:4] if len(firsts) > 1 else [0, 0]
    small = {name: [x[n] for n in kept] for name, x in lists.items()} | dict.fromkeys(depths, len(kept))
    for name, x in given.items():
        if isinstance(x, transformers.PreTrainedConfig):
            small[name] = tiny_config(type(x))
        elif name.endswith(("token_id", "token_index")) or name in ("pad_index", "bos_index", "eos_index"):
            special = {"pad": 0, "bos": 1, "decoder": 1, "eos": 2}
            small[name] = special.get(name.partition("_")[0], VOCABULARY - 1)
        elif name not in small and (type(x) is int or (x is None and re.search(r"experts|value_heads|head_dim", name))):
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
            small |= {name: size} if size is not None and x not in (0, -1) else {}
    if "kv_lora_rank" in small:
        small = {name: x for name, x in small.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    return kind(**small | _SETTINGS.get(kind.model_type, {}) | settings)


def tiny_model(name, **settings):
    kind = getattr(transformers, name)
    config = tiny_config(kind.config_class, **settings)
    if ARCHITECTURES[name] == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > 30e6:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind(config).eval()
    model.generation_config.update(decoder_start_token_id=1, pad_token_id=0)
    # The usual small weights would leave each token's logits almost free of its context.
    with torch.no_grad():
        for each in model.parameters():
            if each.is_floating_point():
                each.normal_(0, each.shape[-1] ** -0.5) if each.dim() > 1 else each.add_(torch.randn_like(each) / 10)
    return model
