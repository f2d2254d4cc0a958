"""Builds a small network, then traces, converts, verifies and times it. Nothing is downloaded."""

import statistics
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import tcc


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.Hardswish())


class Matting(nn.Module):
    """Predicts an opacity and a depth for each pixel of an image."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = block(3, 16)
        self.coarse = nn.Sequential(block(16, 32, stride=2), block(32, 32))
        self.head = nn.Sequential(block(48, 16), nn.Conv2d(16, 2, 1))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fine = self.fine(image)
        coarse = F.interpolate(self.coarse(fine), scale_factor=2, mode="bilinear")
        opacity, depth = self.head(torch.cat([fine, coarse], dim=1)).unbind(1)
        return opacity.sigmoid(), depth.exp()


def milliseconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=5, repeat=30)) / 5 * 1e3


def main() -> None:
    warnings.filterwarnings("ignore", message=r".*torch\.jit\..*")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, image = Matting().eval(), torch.randn(1, 3, 128, 128)

    traced = torch.jit.trace(model, image)
    print("traced    a network with hardswish, bilinear upsampling and unbind")

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        tcc.compile(traced).save(Path(folder, "demo.tcc"))
        module = tcc.load(Path(folder, "demo.tcc"))
        print(f"converted it to {len(module.kernels)} C kernels in {time.perf_counter() - start:.1f} s")
        for kernel in module.kernels:
            print(f"            {kernel.name}")

        tcc.verify_trace_model(model, image, ["c"])
        print("verified  that it matches eager PyTorch")

        compiled, eager = milliseconds(lambda: module(image)), milliseconds(lambda: model(image))
        print(f"timed     tcc {compiled:.2f} ms, eager {eager:.2f} ms: {eager / compiled:.1f}× the speed")


if __name__ == "__main__":
    main()
