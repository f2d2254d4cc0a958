"""Trains a small network with DistributedDataParallel, with its forward and backward passes compiled by tcc.

torchrun --nproc-per-node 2 examples/distributed_training.py weights.pt
"""

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 20


class Classifier(nn.Module):
    """Not a bare nn.Sequential: inside DistributedDataParallel, torch.compile skips torch's own modules."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(nn.functional.hardswish(self.hidden(x)))


def make_problem() -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.randn(96, 16)
    return Classifier(), x, x[:, :4].argmax(1)


def train(model: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, labels: Tensor) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(forward(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", help="the file to save the trained weights in")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, count = dist.get_rank(), dist.get_world_size()
    model, x, labels = make_problem()
    compiled = torch.compile(DistributedDataParallel(model), backend="tcc", options={"threads": 1})
    losses = train(model, compiled, x[rank::count], labels[rank::count])
    if rank == 0:
        torch.save(model.state_dict(), arguments.weights)
        print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f} on {count} processes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
