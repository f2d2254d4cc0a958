"""The models of the sweep: one of each family, as its library builds it, with the race's random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    return model_class(model_class.config_class(**sizes)), inputs()


def _ids(length: int = 16) -> Tensor:
    return torch.randint(3, 1000, (2, length))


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
    "xcit_nano_12_p16_224",
    224: "beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny deit_tiny_distilled_patch16_224 levit_128s "
    "mixer_s32_224 pit_ti_224 swin_tiny_patch4_window7_224 tnt_s_patch16_224 visformer_tiny volo_d1_224",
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
    "Wav2Vec2Model": (_SMALL | {"conv_dim": [64] * 7}, lambda: {"input_values": torch.randn(2, 8000)}),
}

ZOO: dict[str, Entry] = {
    **{
        kind: Entry("transformers", "2 layers, 128 wide", partial(_transformers, kind, *entry))
        for kind, entry in _TRANSFORMERS.items()
    },
    **{
        name: Entry(library, f"{size}×{size}", partial(create, name, size))
        for library, create, table in (("timm", _timm, _TIMM), ("torchvision", _torchvision, _TORCHVISION))
        for size, names in table.items()
        for name in names.split()
    },
}
