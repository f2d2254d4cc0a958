"""The models of the sweep: one of each family, as its library builds it, with the race's random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import diffusers
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

from benchmarks.models import calibrate_batch_norms, randomise_constant_parameters

Example = tuple[nn.Module, Any]


@dataclass(frozen=True)
class Entry:
    library: str
    setting: str
    """The input, and how the model differs from the published one."""
    create: Callable[[], Example]

    def build(self) -> Example:
        """The model in eval mode, and a tuple or a dict of inputs."""
        with torch.no_grad():
            torch.manual_seed(0)
            model, inputs = self.create()
            randomise_constant_parameters(model.eval())
            if isinstance(inputs, tuple):
                calibrate_batch_norms(model, (torch.cat([*inputs, torch.randn_like(*inputs)]),))
        return model, inputs


def _image(size: int) -> Tensor:
    return torch.randn(1, 3, size, size)


def _torchvision(name: str, size: int) -> Example:
    options: dict[str, Any] = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        options["weights_backbone"] = None
    model = torchvision.models.get_model(name, weights=None, **options)
    # Some start so near zero that the output would be little more than the last bias.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) or (isinstance(layer, nn.Linear) and name.startswith("mobilenet")):
            nn.init.kaiming_normal_(layer.weight)
    return model, (_image(size),)


def _timm(name: str, size: int) -> Example:
    model = timm.create_model(name)
    if name.startswith("beit"):  # its head starts so near zero that the output would be little more than the bias
        nn.init.kaiming_normal_(model.head.weight)
    return model, (_image(size),)


def _transformers(kind: str, sizes: dict[str, Any], inputs: Callable[[], dict[str, Tensor]]) -> Example:
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**sizes))
    # Their signal would die out: RT-DETR's best boxes would all tie, and DPT's last ReLU would leave only zeros.
    for layer in model.modules() if kind.startswith(("RTDetr", "DPT")) else ():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    return model, inputs()


def _ids(length: int = 16) -> Tensor:
    return torch.randint(3, 1000, (2, length))


def _diffusers(kind: str, sizes: dict[str, Any], inputs: Callable[[], dict[str, Tensor]]) -> Example:
    return getattr(diffusers, kind)(**sizes), inputs()


def _pixels() -> dict[str, Tensor]:
    return {"pixel_values": _image(128)}


def _conditions() -> dict[str, Tensor]:
    return {"timestep": torch.tensor([10.0]), "encoder_hidden_states": torch.randn(1, 7, 32)}


def _text() -> dict[str, Tensor]:
    return {"input_ids": _ids(), "attention_mask": (torch.arange(16) < torch.tensor([[16], [11]])).long()}


_TORCHVISION = {
    96: "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 mnasnet0_5 "
    "mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 "
    "squeezenet1_1 swin_t swin_v2_t vgg11 wide_resnet50_2 "
    "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large",
    224: "maxvit_t vit_b_32",
}
_TIMM = {
    96: "convmixer_1024_20_ks9_p14 dla34 edgenext_xx_small fastvit_t8 ghostnet_050 hrnet_w18_small lcnet_050 "
    "mobilevit_xxs nf_resnet26 poolformer_s12 pvt_v2_b0 repvgg_a0 res2net50_48w_2s resnest14d twins_svt_small "
    "xcit_nano_12_p16_224 convnextv2_atto efficientvit_b0 focalnet_tiny_srf mambaout_femto mobilenetv4_conv_small "
    "repvit_m0_9 starnet_s1 caformer_s18",
    224: "beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny deit_tiny_distilled_patch16_224 levit_128s "
    "mixer_s32_224 pit_ti_224 swin_tiny_patch4_window7_224 tnt_s_patch16_224 visformer_tiny volo_d1_224 "
    "eva02_tiny_patch14_224 gcvit_xxtiny tiny_vit_5m_224 efficientformerv2_s0",
    240: "crossvit_tiny_240",
    256: "halonet26t",
}
_SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256}
_TEXT = _SMALL | {"vocab_size": 1000}
_DECODER = _TEXT | {"num_key_value_heads": 2, "use_cache": False}
_BOTH_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 256))
} | {"d_model": 128}
_WAVE = _SMALL | {"vocab_size": 32} | {"conv_dim": [64] * 7}
_PYRAMID = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32, 64, 128, 256], "out_indices": [1, 2, 3, 4]}
_BACKBONE = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32, 64, 128, 256], "out_features": ["stage4"]}
_TRANSFORMERS: dict[str, tuple[dict[str, Any], Callable[[], dict[str, Tensor]]]] = {
    "BertModel": (_TEXT, _text),
    "RobertaForMaskedLM": (_TEXT, _text),
    "DistilBertModel": ({"n_layers": 2, "dim": 128, "n_heads": 4, "hidden_dim": 256, "vocab_size": 1000}, _text),
    "AlbertModel": (_TEXT, _text),
    "GPT2LMHeadModel": ({"n_layer": 2, "n_embd": 128, "n_head": 4, "use_cache": False}, _text),
    "T5ForConditionalGeneration": (
        {"num_layers": 2, "d_model": 128, "d_ff": 256, "num_heads": 4, "vocab_size": 1000, "use_cache": False},
        lambda: _text() | {"decoder_input_ids": _ids(7)},
    ),
    "LlamaForCausalLM": (_DECODER, _text),
    "Qwen2ForCausalLM": (_DECODER, _text),
    "Qwen3ForCausalLM": (_DECODER, _text),
    "ViTForImageClassification": (_SMALL, lambda: {"pixel_values": _image(224)}),
    "DetrForObjectDetection": (_BOTH_HALVES | {"backbone_config": _BACKBONE}, lambda: {"pixel_values": _image(128)}),
    "WhisperModel": (
        _BOTH_HALVES | {"use_cache": False},
        lambda: {"input_features": torch.randn(2, 80, 3000), "decoder_input_ids": _ids(7)},
    ),
    **dict.fromkeys(
        (
            "Wav2Vec2Model",
            "HubertForCTC",
            "WavLMForXVector",
            "Wav2Vec2ConformerForCTC",
            "Data2VecAudioModel",
        ),
        (_WAVE, lambda: {"input_values": torch.randn(2, 8000)}),
    ),
    "SEWDModel": (_SMALL, lambda: {"input_values": torch.randn(2, 8000)}),
    "Wav2Vec2BertModel": (_SMALL, lambda: {"input_features": torch.randn(2, 50, 160)}),
    "ASTForAudioClassification": (_SMALL | {"max_length": 100}, lambda: {"input_values": torch.randn(2, 100, 128)}),
    "EncodecModel": ({"num_filters": 8, "hidden_size": 32}, lambda: {"input_values": torch.randn(1, 1, 4800)}),
    "DacModel": (
        {"encoder_hidden_size": 8, "decoder_hidden_size": 64, "n_codebooks": 3},
        lambda: {"input_values": torch.randn(1, 1, 4096)},
    ),
    "SpeechT5HifiGan": (
        {"upsample_initial_channel": 64, "initializer_range": 0.05},
        lambda: {"spectrogram": torch.randn(1, 20, 80)},
    ),
    "YolosForObjectDetection": (_SMALL, _pixels),
    **dict.fromkeys(
        ("ConditionalDetrForObjectDetection", "DabDetrForObjectDetection", "TableTransformerForObjectDetection"),
        (_BOTH_HALVES | {"backbone_config": _BACKBONE, "hidden_size": 128}, _pixels),
    ),
    "DeformableDetrForObjectDetection": (_BOTH_HALVES | {"backbone_config": _PYRAMID, "num_queries": 20}, _pixels),
    "RTDetrForObjectDetection": (
        {"backbone_config": _PYRAMID | {"out_indices": [2, 3, 4]}, "decoder_layers": 2, "num_queries": 20},
        _pixels,
    ),
    "SegformerForSemanticSegmentation": ({}, _pixels),
    "UperNetForSemanticSegmentation": (
        {"backbone_config": _PYRAMID, "hidden_size": 64, "use_auxiliary_head": False},
        _pixels,
    ),
    "MobileViTV2ForSemanticSegmentation": ({"width_multiplier": 0.5}, _pixels),
    "Mask2FormerForUniversalSegmentation": (
        {"backbone_config": _PYRAMID, "encoder_layers": 2, "decoder_layers": 3, "num_queries": 10},
        _pixels,
    ),
    "GLPNForDepthEstimation": ({}, _pixels),
    "DPTForDepthEstimation": (
        _SMALL | {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [16, 32, 64, 64]},
        _pixels,
    ),
    "Swin2SRForImageSuperResolution": ({"depths": [2], "num_heads": [6]}, lambda: {"pixel_values": _image(32)}),
    "Dinov2Model": (_SMALL, _pixels),
    "VideoMAEModel": (
        _SMALL | {"image_size": 64, "num_frames": 4},
        lambda: {"pixel_values": torch.randn(1, 4, 3, 64, 64)},
    ),
    **dict.fromkeys(
        ("CLIPModel", "SiglipModel"),
        (
            {"text_config": _TEXT | {"eos_token_id": 2, "bos_token_id": 1}, "vision_config": _SMALL},
            lambda: _text() | {"pixel_values": _image(224)},
        ),
    ),
    **dict.fromkeys(
        ("DebertaV2Model", "MPNetModel", "FNetModel", "ConvBertModel"), (_TEXT | {"embedding_size": 128}, _text)
    ),
    "ModernBertModel": (_TEXT | {"pad_token_id": 0}, _text),
    "LongformerModel": (_TEXT | {"attention_window": 8}, _text),
    "PatchTSTForPrediction": ({"num_input_channels": 3}, lambda: {"past_values": torch.randn(2, 32, 3)}),
}
_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}
_DIFFUSERS: dict[str, tuple[dict[str, Any], Callable[[], dict[str, Tensor]]]] = {
    "UNet2DModel": (
        _BLOCKS
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        lambda: {"sample": _image(32), "timestep": torch.tensor(10)},
    ),
    "UNet2DConditionModel": (
        _BLOCKS
        | {"cross_attention_dim": 32, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        lambda: {"sample": torch.randn(1, 4, 16, 16), **_conditions()},
    ),
    **dict.fromkeys(
        ("AutoencoderKL", "VQModel"),
        (
            _BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
            lambda: {"sample": _image(32)},
        ),
    ),
    "DiTTransformer2DModel": (
        {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 16},
        lambda: {
            "hidden_states": torch.randn(1, 4, 32, 32),
            "timestep": torch.tensor([10]),
            "class_labels": torch.tensor([3]),
        },
    ),
    "SD3Transformer2DModel": (
        {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 16, "caption_projection_dim": 64}
        | {"joint_attention_dim": 32, "pooled_projection_dim": 8},
        lambda: {"hidden_states": torch.randn(1, 16, 16, 16), "pooled_projections": torch.randn(1, 8), **_conditions()},
    ),
    "FluxTransformer2DModel": (
        {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
        | {"joint_attention_dim": 32, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)},
        lambda: (
            {"hidden_states": torch.randn(1, 16, 64), "pooled_projections": torch.randn(1, 8), **_conditions()}
            | {"img_ids": torch.rand(16, 3), "txt_ids": torch.zeros(7, 3)}
        ),
    ),
}

ZOO: dict[str, Entry] = {
    **{
        kind: Entry(library, "small", partial(create, kind, *entry))
        for library, create, table in (
            ("transformers", _transformers, _TRANSFORMERS),
            ("diffusers", _diffusers, _DIFFUSERS),
        )
        for kind, entry in table.items()
    },
    **{
        name: Entry(library, f"{size}×{size}", partial(create, name, size))
        for library, create, table in (("timm", _timm, _TIMM), ("torchvision", _torchvision, _TORCHVISION))
        for size, names in table.items()
        for name in names.split()
    },
}
