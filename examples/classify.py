"""Classifies images with ResNet-18, compiled once for any batch and any image size.

python examples/classify.py photo.jpg ...
"""

import sys

import timm
import torch
from PIL import Image
from torch import nn
from torch.export import Dim
from torchvision.transforms import functional as F

import tcc

NAME = "resnet18.a1_in1k"


def compile_classifier(model: nn.Module) -> tcc.Module:
    axes = {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    return tcc.compile(model.eval(), torch.zeros(2, 3, 224, 256), dynamic_shapes=[axes])


def main(paths: list[str]) -> None:
    images = [Image.open(path).convert("RGB") for path in paths]
    model, labels = timm.create_model(NAME, pretrained=True), timm.data.ImageNetInfo()
    classifier, config = compile_classifier(model), model.pretrained_cfg
    for path, image in zip(paths, images, strict=True):
        # The shorter side becomes 224 pixels, and nothing is cropped.
        pixels = F.normalize(F.to_tensor(F.resize(image, 224)), config["mean"], config["std"])
        chance, label = classifier(pixels[None])[0].softmax(0).max(0)
        print(f"{path}: {labels.index_to_description(label.item())} ({chance:.0%})")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
