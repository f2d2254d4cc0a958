"""Random small models that keep state in Python, each held to eager over five calls.

python -m tests.sweeps.stateful --count 2000
"""

import argparse
import random
from collections import Counter

import torch
from torch.export import Dim

import tcc
from tests.effects.models import make
from tests.frontend.agreement import Interpreted

CALLS = 5
HOMES = [
    "self.{}",
    "self.inner.{}",
    "self.helper.{}",
    "type(self).{}",
    "self.table['{}']",
    "self.table['deep']['{}']",
    "SHARED['{}']",
    "{}",
]
PRELUDE = [
    "global SHARED, n, k, h, g, on, xs",
    "self.inner, self.helper, self.table, SHARED = nn.Module(), types.SimpleNamespace(), {'deep': {}}, {}",
]
# `y` has the input's shape, and `s` is a summary of it that has a fixed one.
FIRST = {
    "n": ["0", "3", "0.5"],
    "k": ["0", "1"],
    "h": ["None", "torch.zeros(3)", "torch.ones(3)", "{g}"],
    "g": ["torch.zeros(3)", "torch.arange(3.0)"],
    "on": ["False", "True"],
    "xs": ["[]", "[torch.ones(3)]", "collections.deque(maxlen=2)"],
}
STEPS = [
    *("{n} += 1", "{n} = {n} * 0.5 + 1", "{n} += x.shape[0]", "{n} = {k}", "{n} = s.sum().item()", "{n} = 0"),
    *(
        "{k} += 1",
        "{k} = ({k} + 1) % 3",
        "{k} = x.shape[0]",
        "{k} = max({k}, x.shape[0])",
        "{on} = not {on}",
        "{on} = True",
    ),
    *("{h} = s", "{h} = s if {h} is None else {h} * 0.5 + s", "{h} = None", "{h} = {g}", "{h} = s * {n}"),
    *("{g} = {g} + s", "{g} += s", "{g}.mul_(0.5)", "{g}[{k} % 3] = s[0]", "{g} = s * 2", "{g} = torch.zeros(3)"),
    *("{h}, {g} = {g}, s + 1", "{h} = {g}.view(3)", "{h} = torch.arange(3.0) if {h} is None else {h}"),
    *("{xs}.append(s)", "{xs}.clear()", "{xs} = [*{xs}, s][-2:]", "{xs} and {xs}.pop()", "self.last = y"),
]
READS = [
    *("y = y + {n}", "y = y * ({k} + 1)", "y = -y if {on} else y", "y = y + {g}", "y = y if {h} is None else y - {h}"),
    *("y = y + len({xs})", "y = y + sum({xs})", "y = y * {xs}[-1] if {xs} else y", "y = y + {g}[{k} % 3]"),
    *("s = s + {g}", "y = y.cos()"),
]
CONDITIONS = [
    *("{n} > 2", "{k} % 2", "{k} == 1", "{on}", "{h} is None", "len({xs}) > 1"),
    *("x.shape[0] > 2", "x.shape[0] == 1", "x.shape[0] % 2", "x.shape[0] != {k}"),
]


def random_model(generator):
    """The text of `__init__` and of `forward`."""
    homes = {name: generator.choice(HOMES).format(name) for name in FIRST}
    # A program that keeps to a few variables reads more of what it writes.
    unused = generator.sample(list(FIRST), 2)

    def pick(choices):
        return generator.choice([x for x in choices if not any(f"{{{name}}}" in x for name in unused)]).format(**homes)

    setup = [f"{homes[name]} = {generator.choice(FIRST[name]).format(**homes)}" for name in sorted(FIRST)]
    lines = [pick(STEPS) for _ in range(generator.randint(1, 3))] + [pick(READS) for _ in range(2)]
    generator.shuffle(lines)
    lines = [f"if {pick(CONDITIONS)}: {line}" if generator.random() < 0.25 else line for line in lines]
    return "\n".join([*PRELUDE, *setup]), "\n".join([PRELUDE[0], "y, s = x * 2, x.sum(0)", *lines, "return y + s"])


def run(seed, compiler=Interpreted):
    """How the model fared. A wrong answer is an AssertionError."""
    generator = random.Random(seed)
    torch.manual_seed(seed)
    setup, body = random_model(generator)
    is_dynamic, rows = generator.random() < 0.5, generator.randint(2, 4)
    inputs = [torch.randn(generator.randint(1, 5) if is_dynamic else rows, 3) for _ in range(CALLS)]
    model, outcome = make(setup, body), "right"
    try:
        compiled = compiler(model, torch.randn(rows, 3), dynamic_shapes=({0: Dim("rows")},) if is_dynamic else None)
    except tcc.TccError:
        compiled, outcome = make(setup, body), "refused"
    for x in inputs:
        try:
            result = compiled(x.clone())
        except tcc.TccError:
            outcome = "a size refused at a call"
            continue
        try:
            # The model that was compiled is the reference, so that any mark left on it shows too.
            torch.testing.assert_close(result, model(x.clone()), equal_nan=True)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{setup}\n\n{body}\n{error}") from None
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--build-every", type=int, default=10, help="the rest run on the interpreter")
    options, outcomes = parser.parse_args(), Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            outcomes[run(seed, Interpreted if seed % options.build_every else tcc.compile)] += 1
        except Exception as error:
            print(f"FAILED {seed}: {type(error).__name__}: {error}\n", flush=True)
            outcomes["failed"] += 1
    print(", ".join(f"{outcome}: {count}" for outcome, count in outcomes.most_common()))
    raise SystemExit("failed" in outcomes)


if __name__ == "__main__":
    main()
