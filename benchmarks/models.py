"""The models of the race, with seeded random weights that keep every layer's activations alive."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.cases import relative_distance

Example = tuple[nn.Module, tuple[Tensor, ...]]


class UNet(nn.Module):
    """A two-class U-Net: max-pool on the way down, bilinear upsampling and concatenation on the way up."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_conv(narrow, wide) for narrow, wide in pairwise((3, *widths)))
        self.up = nn.ModuleList(_double_conv(wide + narrow, narrow) for wide, narrow in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            x = level(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for level, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False)
            x = level(torch.cat([x, skip], dim=1))
        return self.head(x)


class LastHiddenState(nn.Module):
    """A transformers model as a function from token ids to one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids=input_ids).last_hidden_state


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


def _torchvision(name: str, **options: bool) -> Example:
    import torchvision

    model = torchvision.models.get_model(name, weights=None, **options)
    if name.startswith("mobilenet"):
        # Its head starts so near zero that the output would be little more than the last bias.
        for layer in model.classifier:
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
    return model, (torch.randn(1, 3, 224, 224),)


def _timm(name: str) -> Example:
    import timm

    return timm.create_model(name, pretrained=False), (torch.randn(1, 3, 224, 224),)


def _unet() -> Example:
    return UNet(), (torch.randn(1, 3, 256, 256),)


def _bert(tokens: int, **sizes: int) -> Example:
    from transformers import BertConfig, BertModel

    config = BertConfig.from_dict(sizes)
    # The pooler's result is not returned, so only eager would pay for it.
    model = BertModel(config, add_pooling_layer=False)
    return LastHiddenState(model), (torch.randint(config.vocab_size, (1, tokens)),)


def _electra_small() -> Example:
    from transformers import ElectraConfig, ElectraModel

    config = ElectraConfig()
    return LastHiddenState(ElectraModel(config)), (torch.randint(config.vocab_size, (1, 128)),)


def _t5_small_encoder() -> Example:
    from transformers import T5Config, T5EncoderModel

    config = T5Config()
    return LastHiddenState(T5EncoderModel(config)), (torch.randint(config.vocab_size, (1, 64)),)


def _gpt2() -> Example:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(use_cache=False)
    return LastHiddenState(GPT2Model(config)), (torch.randint(config.vocab_size, (1, 64)),)


def _mlp() -> Example:
    model = nn.Sequential(nn.Linear(64, 128), nn.Hardswish(), nn.Linear(128, 128), nn.Hardswish(), nn.Linear(128, 10))
    return model, (torch.randn(1, 64),)


def randomise_constant_parameters(model: nn.Module) -> None:
    """Redraw parameters that start as one repeated value: layer scales, zeroed heads, biases and norms' scales.

    Left alone, they silence whole branches or act as the identity, and a wrong kernel goes unnoticed.
    """
    for name, parameter in model.named_parameters():
        if parameter.min() != parameter.max():
            continue
        if name.endswith("bias"):
            parameter.normal_(std=0.05)
        elif parameter.squeeze().dim() <= 1:
            parameter.uniform_(0.5, 1.0)
        else:
            parameter.normal_(std=parameter[0].numel() ** -0.5)


def calibrate_batch_norms(model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Set each batch norm's running statistics to those of one pass in training mode."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(*batched(inputs, 2))
    model.eval()


def _build(create: Callable[[], Example]) -> Example:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model, inputs = create()
        model.eval()
        randomise_constant_parameters(model)
        calibrate_batch_norms(model, inputs)
    return model, inputs


_ARCHITECTURES: dict[str, Callable[[], Example]] = {
    "resnet18": partial(_torchvision, "resnet18"),
    "resnet50": partial(_torchvision, "resnet50"),
    "mobilenet_v3_large": partial(_torchvision, "mobilenet_v3_large"),
    "efficientnet_b0": partial(_torchvision, "efficientnet_b0"),
    "convnext_tiny": partial(_torchvision, "convnext_tiny"),
    "unet": _unet,
    "vit_small": partial(_timm, "vit_small_patch16_224"),
    "swin_tiny": partial(_timm, "swin_tiny_patch4_window7_224"),
    "bert_base": partial(_bert, tokens=128),
    "minilm": partial(_bert, tokens=32, num_hidden_layers=6, hidden_size=384, intermediate_size=1536),
    "gpt2": _gpt2,
    "mlp": _mlp,
}

#: Each entry builds a model in eval mode and its inputs at batch 1: the same ones in every process.
MODELS: dict[str, Callable[[], Example]] = {name: partial(_build, create) for name, create in _ARCHITECTURES.items()}

#: These show whether a gain carries over to other models. Never profile them, or tune for them.
HELD_OUT: dict[str, Callable[[], Example]] = {
    name: partial(_build, create)
    for name, create in {
        "googlenet": partial(_torchvision, "googlenet", aux_logits=False, init_weights=False),
        "mnasnet1_0": partial(_torchvision, "mnasnet1_0"),
        "dla34": partial(_timm, "dla34"),
        "efficientnetv2_b0": partial(_timm, "tf_efficientnetv2_b0"),
        "poolformer_s12": partial(_timm, "poolformer_s12"),
        "pvt_v2_b0": partial(_timm, "pvt_v2_b0"),
        "edgenext_xx_small": partial(_timm, "edgenext_xx_small"),
        "deit_tiny": partial(_timm, "deit_tiny_patch16_224"),
        "electra_small": _electra_small,
        "t5_small_encoder": _t5_small_encoder,
    }.items()
}

#: Every model that can be raced by name.
NAMED = MODELS | HELD_OUT | {"regnet_y_800mf": partial(_build, partial(_torchvision, "regnet_y_800mf"))}


def batched(inputs: tuple[Tensor, ...], batch: int) -> tuple[Tensor, ...]:
    """Grow inputs of batch 1 to `batch` samples, all different so that mixing two up shows as an error."""
    return tuple(torch.cat([x.flatten().roll(sample).view_as(x) for sample in range(batch)]) for x in inputs)


def relative_error(actual: Tensor | ArrayLike, expected: Tensor | ArrayLike) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, computed in float64."""
    return relative_distance(_as_float64(actual), _as_float64(expected))


def _as_float64(x: Tensor | ArrayLike) -> np.ndarray:
    return x.detach().cpu().double().numpy() if isinstance(x, Tensor) else np.asarray(x, dtype=np.float64)
