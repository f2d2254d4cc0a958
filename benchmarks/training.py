"""Races a training step (forward, loss, backward) through torch.compile: tcc against eager and Inductor.

python -m benchmarks.training [--threads 2] [--rounds 7] [--no-inductor] [MODEL ...]

Each engine's loss and gradients are first checked against eager's. Then the engines take turns in one process.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.models import UNet, randomise_constant_parameters, relative_error
from benchmarks.turns import take_turns

Task = tuple[nn.Module, Tensor, Tensor]  # a model that gives logits, a batch, and its labels

_TOLERANCE = 1e-4
_JITTER = 1e-5  # of the weights, which stands for another engine's rounding in a deep network
_WARM_STEPS, _TIMED_STEPS = 1, 3  # in each turn


class Tagger(nn.Module):
    """BERT with a class for each token."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertForTokenClassification

        super().__init__()
        sizes = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.model = BertForTokenClassification(BertConfig.from_dict(sizes | dropout | {"num_labels": 9}))

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids).logits.flatten(0, 1)


def _classifier(name: str, **options: float) -> Task:
    import torchvision

    return torchvision.models.get_model(name, **options), torch.randn(8, 3, 96, 96), torch.randint(1000, (8,))


#: None has dropout, since no two engines draw the same numbers and their gradients could not be compared.
TASKS: dict[str, tuple[str, Callable[[], Task]]] = {
    "resnet18": ("8×3×96×96", partial(_classifier, "resnet18")),
    "mobilenet_v2": ("8×3×96×96", partial(_classifier, "mobilenet_v2", dropout=0)),
    "unet": ("8×3×64×64", lambda: (UNet(), torch.randn(8, 3, 64, 64), torch.randint(2, (8, 64, 64)))),
    "bert": ("1×256", lambda: (Tagger(), torch.randint(30522, (1, 256)), torch.randint(9, (256,)))),
}


def make_task(name: str) -> Task:
    torch.manual_seed(0)
    model, x, labels = TASKS[name][1]()
    with torch.no_grad():
        randomise_constant_parameters(model)
    return model.train(), x, labels


class Trainer:
    """One engine, with its own copy of the model. The loss is compiled with the model."""

    def __init__(self, task: Task, compile: Callable[..., Callable[..., Tensor]] = lambda function: function) -> None:
        model, self.x, self.labels = copy.deepcopy(task)
        self.parameters = list(model.parameters())
        self.loss = compile(lambda x, labels: F.cross_entropy(model(x), labels))

    def step(self) -> Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        loss = self.loss(self.x, self.labels)
        loss.backward()
        return loss

    def results(self) -> tuple[Tensor, Tensor]:
        """The loss, and all the gradients as one vector."""
        return self.step(), torch.cat([x.grad.flatten() for x in self.parameters if x.grad is not None])

    def seconds(self) -> float:
        times = []
        for _ in range(_WARM_STEPS + _TIMED_STEPS):
            start = time.perf_counter()
            self.step()
            times.append(time.perf_counter() - start)
        return statistics.median(times[_WARM_STEPS:])


def check(task: Task, trainers: dict[str, Trainer]) -> tuple[float, float]:
    """Holds each engine to eager, and gives the error of tcc's gradients and its limit.

    Rounding flips a few ReLUs, and each flip moves the gradients far more than rounding does. So the limit is how far
    eager's own gradients move when its weights are jittered, if that is more than the tolerance.
    """
    expected, jittered = trainers["eager"].results(), Trainer(task)
    with torch.no_grad():
        for parameter in jittered.parameters:
            parameter *= 1 + _JITTER * torch.randn_like(parameter)
    limits = _TOLERANCE, max(_TOLERANCE, relative_error(jittered.results()[1], expected[1]))
    errors = {engine: [*map(relative_error, trainer.results(), expected)] for engine, trainer in trainers.items()}
    for engine, found in errors.items():
        for what, error, limit in zip(("loss", "gradients"), found, limits, strict=True):
            if not error <= limit:
                raise SystemExit(f"{engine} is {error:.1e} from eager in the {what}, and the limit is {limit:.1e}.")
    return errors["tcc"][1], limits[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(TASKS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-inductor", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.models) - set(TASKS):
        parser.error(f"there is no model {min(unknown)}. The models are {', '.join(TASKS)}.")
    torch.set_num_threads(args.threads)
    engines = {"tcc": partial(torch.compile, backend="tcc", options={"threads": args.threads, "fallback": False})}
    engines |= {} if args.no_inductor else {"Inductor": partial(torch.compile, backend="inductor")}
    peers = ["eager", *list(engines)[1:]]
    heads = [*(f"{name}, ms" for name in ("tcc", *peers)), *(f"lead over {name}" for name in peers)]
    print(f"| model | batch | {' | '.join(heads)} | gradients' error (limit) |")
    print(f"|---|---|{'--:|' * (len(heads) + 1)}")
    leads = []
    for name in args.models or TASKS:
        torch.compiler.reset()
        task = make_task(name)
        trainers = {"eager": Trainer(task)} | {engine: Trainer(task, compile) for engine, compile in engines.items()}
        error, limit = check(task, trainers)
        ours, *theirs = take_turns(*(trainers[engine].seconds for engine in ("tcc", *peers)), rounds=args.rounds)
        leads.append([each / ours for each in theirs])
        cells = [*(f"{each * 1e3:.1f}" for each in (ours, *theirs)), *(f"{lead:.2f}" for lead in leads[-1])]
        cells.append(f"{error:.0e} ({limit:.0e})")
        print(f"| {name} | {TASKS[name][0]} | {' | '.join(cells)} |", flush=True)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*leads, strict=True)]
    print(f"| geometric mean | |{' |' * (1 + len(peers))} {' | '.join(means)} | |")


if __name__ == "__main__":
    main()
