"""What a call changes in Python and a later call reads becomes the module's state, or the model is refused."""

import functools
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tcc
from tests.effects.models import assert_same_calls, check_calls, make
from tests.frontend.agreement import Interpreted

STATE = {
    "the previous frame": (
        "self.previous = None",
        "before, self.previous = x if self.previous is None else self.previous, x\nreturn x - before",
    ),
    "an attribute made by the first call": (
        "",
        "self.h = self.h * 0.5 + x if hasattr(self, 'h') else x * 2\nreturn self.h + 1",
    ),
    "a tensor shared with a constant": (
        "self.h = self.h0 = torch.ones(3)",
        "self.h = self.h + x\nreturn self.h + self.h0",
    ),
    "a shared tensor written, then replaced": (
        "self.h = self.h0 = torch.ones(3)",
        "self.h.mul_(2)\nself.h = self.h + x\nreturn self.h + self.h0",
    ),
    "a view of a constant": (
        "self.all = torch.ones(6); self.h = self.all[:3]",
        "self.h = self.h + x\nreturn self.h + self.all[:3]",
    ),
    "a number": ("self.n = 0", "self.n += 1\nreturn x * self.n"),
    "a returned number": ("self.n = 0", "self.n += 1\nreturn x, self.n"),
    "a float": ("self.rate = 1", "self.rate *= 0.5\nreturn x * self.rate"),
    "a number from data": ("self.top = 0.0", "y = x - self.top\nself.top = x.max().item()\nreturn y"),
    "a bool from data": (
        "self.was = False",
        "y = x * 2 if self.was else x\nself.was = x.sum().item() > 0\nreturn y + 1",
    ),
    "a late change": ("type(self).calls = 0", "self.calls += 1\nreturn x * (2 if self.calls > 5 else 1)"),
    "a class's attribute": ("type(self).n = 0", "type(self).n += 2\nreturn x + self.n"),
    "a global": ("global n; n = 0", "global n\nn += 1\nreturn x * n"),
    "a global by name": ("globals()['n'] = 0", "globals()['n'] += 1\nreturn x * globals()['n']"),
    "a global tensor": ("global h; h = torch.zeros(3)", "global h\nh = h + x\nreturn h * 2"),
    "another module's global": (
        "global other; other = types.ModuleType('other'); other.n = 0",
        "other.n += 1\nreturn x * other.n",
    ),
    "a module that the call imports": (
        "import sys; sys.modules['user_counts'] = m = types.ModuleType('user_counts'); m.n = 0",
        "import user_counts\nuser_counts.n += 1\nreturn x * user_counts.n",
    ),
    "a gradient": (
        "self.w = nn.Parameter(torch.ones(3))",
        "with torch.enable_grad():\n    (self.w * x).sum().backward()\nreturn self.w.grad * 1",
    ),
    "a buffer that is compared": ("self.register_buffer('b', torch.zeros(3))", "return x * (self.b.add_(1) > 2)"),
    "a recurrent layer's": (
        "torch.manual_seed(0); self.cell, self.s = nn.LSTM(3, 4), None",
        "y, self.s = self.cell(x[None], self.s)\nreturn y",
    ),
    "a place in a table": (
        "self.n, self.t = 0, torch.arange(99.0)",
        "y = x + self.t[self.n : self.n + 3]\nself.n += 3\nreturn y",
    ),
    "a private global": ("globals()['__n'] = 0", "globals()['__n'] += 1\nreturn x * globals()['__n']"),
    "an attribute whose name is computed": (
        "self.s = types.SimpleNamespace(n0=[0])",
        "getattr(self.s, f'n{x.dim() - 1}')[0] += 1\nreturn x * getattr(self.s, f'n{x.dim() - 1}')[0]",
    ),
    "an event": ("self.e = threading.Event()", "y = x * self.e.is_set()\nself.e.set()\nreturn y"),
    "whether a weight is frozen": (
        "self.w = nn.Parameter(torch.ones(3))",
        "y = x * self.w.requires_grad\nself.w.requires_grad_(False)\nreturn y",
    ),
    "a closure": (
        "n = 0\ndef count():\n    nonlocal n\n    n += 1\n    return n\nself.count = count",
        "return x * self.count()",
    ),
    "a closure made by the first call": (
        "def counter(n=0):\n    def count():\n        nonlocal n\n        n += 1\n        return n\n    return count\n"
        "self.make, self.count = counter, None",
        "self.count = self.count or self.make()\nreturn x * self.count()",
    ),
    "a default argument": (
        "def count(seen=[0]):\n    seen[0] += 1\n    return seen[0]\nself.count = count",
        "return x * self.count()",
    ),
    "a function's attribute": ("self.f = lambda: 0; self.f.n = 0", "self.f.n += 1\nreturn x * self.f.n"),
    "a helper object": (
        "self.s = types.SimpleNamespace(h=torch.zeros(3))",
        "self.s.h = self.s.h + x\nreturn -self.s.h",
    ),
    "slots": (
        "class S:\n    __slots__ = ('n',)\nself.s = S(); self.s.n = 1",
        "self.s.n += 1\nreturn x / self.s.n",
    ),
    "a thread's own": ("self.s = threading.local(); self.s.n = 0", "self.s.n += 1\nreturn x * self.s.n"),
    "a tensor's attribute": ("self.w = torch.ones(3); self.w.n = 0", "self.w.n += 1\nreturn x * self.w.n"),
    "nested containers": ("self.d = {'a': ([0],)}", "self.d['a'][0][0] += 1\nreturn x * self.d['a'][0][0]"),
    "a counter's keys": ("self.d = collections.Counter()", "self.d['a'] += 1\nreturn x * self.d['a']"),
    "a tuple of tensors": (
        "self.pair = None",
        "h, c = self.pair or (x * 0, x)\nself.pair = (h + c, x)\nreturn h - c",
    ),
    "a toggle": ("self.on = False", "self.on = not self.on\nreturn x + 1 if self.on else x * 3"),
    "results of two sizes": ("self.on = False", "self.on = not self.on\nreturn x + 1 if self.on else x[:2] * 2"),
    "a word": ("self.mode = 'a'", "self.mode = {'a': 'b', 'b': 'c', 'c': 'a'}[self.mode]\nreturn x * ord(self.mode)"),
    "a window": (
        "self.frames = collections.deque(maxlen=3)",
        "self.frames.append(x)\nreturn torch.stack(list(self.frames)).mean(0)",
    ),
    "a list cut short": ("self.xs = []", "self.xs = (self.xs + [x])[-4:]\nreturn sum(self.xs)"),
    "a delay line": (
        "self.xs = [None, None]",
        "self.xs.append(x)\nold = self.xs.pop(0)\nreturn -x if old is None else old",
    ),
    "a ring": (
        "self.i, self.xs = 0, [torch.zeros(3) for _ in range(3)]",
        "self.xs[self.i] = x\nself.i = (self.i + 1) % 3\nreturn self.xs[self.i] + 1",
    ),
    "a position in a buffer": (
        "self.i = 0; self.register_buffer('ring', torch.zeros(5, 3))",
        "self.ring[self.i] = x\nself.i = (self.i + 1) % 5\nreturn self.ring.cumsum(0)",
    ),
    "a swap": ("self.a, self.b = torch.zeros(3), torch.ones(3)", "self.a, self.b = self.b, self.a\nreturn x + self.a"),
    "a reset": (
        "self.n, self.h = 0, None",
        "self.n += 1\nself.h = x if self.h is None or self.n % 3 == 0 else self.h + x\nreturn self.h * 2",
    ),
    "a tensor made once and then written": (
        "self.h = None",
        "if self.h is None:\n    self.h = torch.zeros(3)\nself.h += x\nreturn self.h * 2",
    ),
    "a kept view of a buffer": (
        "self.view = None; self.register_buffer('b', torch.zeros(4))",
        "if self.view is None:\n    self.view = self.b[1:]\nself.b += x.sum()\nreturn self.view * 2",
    ),
    "the order of keys": (
        "self.d = collections.OrderedDict(a=1, b=2)",
        "self.d.move_to_end(next(iter(self.d)))\nreturn x * list(self.d.values())[0]",
    ),
    "a set": ("self.s = set()", "y = x * len(self.s)\nself.s.add(1)\nreturn y"),
    "a cached tensor that is written": (
        "self.get = functools.cache(lambda: torch.zeros(3))",
        "return self.get().add_(x) * 2",
    ),
    "a layer's mode": ("self.norm = nn.BatchNorm1d(1)", "y = x * self.norm.training\nself.norm.train()\nreturn y"),
}


@pytest.mark.parametrize(("setup", "body"), STATE.values(), ids=STATE)
def test_python_state_becomes_the_modules(setup, body):
    check_calls(setup, body)


@pytest.mark.parametrize("name", ["the previous frame", "a late change", "a window", "a position in a buffer"])
@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_python_state_is_reset_and_pickled_like_any_other(name, target):
    module = check_calls(*STATE[name], compiler=functools.partial(tcc.compile, target=target))
    module.reset()
    model, inputs = make(*STATE[name]), torch.randn(8, 3)
    assert_same_calls(module, model, inputs[:4])
    assert_same_calls(pickle.loads(pickle.dumps(module)), model, inputs[4:])


HARMLESS = {
    "a table": ("self.t = None", "if self.t is None:\n    self.t = torch.arange(3).cos()\nreturn x * self.t"),
    "tables by size": ("self.t = {}", "return x + self.t.setdefault(x.shape, torch.arange(3))"),
    "lru_cache": ("self.t = functools.lru_cache(lambda n: torch.arange(n).float())", "return x + self.t(x.shape[0])"),
    "lru_cache of a tensor": ("self.f = functools.lru_cache(lambda y: y.cos())", "return self.f(x)"),
    "cached_property": (
        "type(self).t = functools.cached_property(lambda self: torch.ones(3)); type(self).t.attrname = 't'",
        "return x + self.t",
    ),
    "a distribution's lazy field": (
        "self.d = torch.distributions.Categorical(torch.tensor([0.2, 0.3, 0.5]))",
        "return x + self.d.logits",
    ),
    "a function made once": ("self.f = None", "self.f = self.f or (lambda y: y + self.training)\nreturn self.f(x)"),
    "the last result": ("", "self.last = x * 2\nreturn self.last + 1"),
    "a count": ("self.n = 0", "self.n += 1\nreturn x * 2"),
    "a count that is printed": (
        "self.n = 0",
        "self.n += 1\nif self.n % 100 == 0:\n    print(f'{self.n:05d}')\nreturn -x",
    ),
    "a list": ("self.seen = []", "self.seen.append(x.sum().item())\nreturn -x"),
    "a list of texts": ("self.n, self.seen = 0, []", "self.n += 1\nself.seen.append(f'{self.n} {x}')\nreturn -x"),
    "a list that is trimmed": (
        "self.seen = []",
        "self.seen.append(x)\nif len(self.seen) > 100:\n    self.seen.pop(0)\nreturn -x",
    ),
    "a new list each time": ("self.seen = []", "self.seen = self.seen + [x]\nreturn -x"),
    "a dict by step": ("self.n, self.seen = 0, {}", "self.seen[self.n] = x\nself.n += 1\nreturn -x"),
    "a tensor that grows": ("self.all = torch.zeros(0)", "self.all = torch.cat([self.all, x])\nreturn -x"),
    "a sum": ("self.total = 0", "self.total = self.total + x.sum()\nreturn -x"),
    "a selection": ("", "self.kept = x[x > 0]\nreturn -x"),
    "an array": ("self.hits = np.zeros(2)", "self.hits[0] += 1\nreturn -x"),
    "a timer": (
        "self.took = 0",
        "start = time.perf_counter()\ny = -x\nself.took += time.perf_counter() - start\nreturn y",
    ),
    "a timer that is logged": (
        "self.times = []",
        "start = time.time()\ny = -x\nself.times.append(took := time.time() - start)\nprint('%.3f' % took, int(took))\n"
        "logging.getLogger('m').error('%.3f', took)\nself.average = np.mean(self.times)\nreturn y",
    ),
    "a date": ("self.notes = {}", "self.notes['last'] = datetime.datetime.now()\nreturn -x"),
    "a dict by a step's name": ("self.n, self.h = 0, {}", "self.n += 1\nself.h[f'step{self.n}'] = x\nreturn -x"),
    "counts in many layers": (
        "self.counts = [0] * 9",
        "for n in range(9):\n    self.counts[n] += 1\n    if self.counts[n] % 100 == 0:\n        print(n)\nreturn -x",
    ),
    "the last that a hook has kept": (
        "self.inner, self.seen = nn.ReLU(), []\nself.inner.register_forward_hook(lambda m, i, o: self.seen.append(o))",
        "self.inner(x)\nreturn self.seen[-1] * 2",
    ),
    "a queue that is filled": ("import queue; self.q = queue.Queue()", "self.q.put(x)\nreturn -x"),
    "a serial number": ("self.ids = itertools.count()", "self.id = next(self.ids)\nreturn -x"),
    "a draw for training": ("", "p = random.uniform(0, 1)\nreturn x if self.training and p < 0.5 else -x"),
    "a chance of zero": ("", "return x if np.random.rand() < 0 else -x"),
    "a seeded draw": ("", "random.seed(1)\nnp.random.seed(2)\nreturn x * random.random() + np.random.rand()"),
    "a local generator": ("", "return x * np.random.default_rng(0).random()"),
    "a hook for one call": (
        "self.inner = nn.ReLU()",
        "self.hook = self.inner.register_forward_hook(lambda m, i, o: o + 1)\n"
        "y = self.inner(x)\nself.hook.remove()\nreturn y",
    ),
}


@pytest.mark.parametrize(("setup", "body"), HARMLESS.values(), ids=HARMLESS)
def test_caches_and_records_cost_no_state(setup, body):
    assert check_calls(setup, body, calls=4).program.state == ()


REFUSED = {
    "a list that is read": ("self.xs = []", "self.xs.append(x)\nreturn sum(self.xs)", "'xs'"),
    "a list's length": ("self.xs = []", "self.xs.append(0)\nreturn x * 2 if len(self.xs) > 99 else x", "'xs'"),
    "a list that runs out": ("self.xs = [1, 2, 3]", "return x * self.xs.pop()", "'xs"),
    "a tensor that grows": ("self.h = torch.zeros(0)", "self.h = torch.cat([self.h, x])\nreturn self.h.sum()", "'h'"),
    "a loop's count": ("self.n = 0", "self.n += 1\nfor _ in range(self.n):\n    x = x + 1\nreturn x", "'n'"),
    "an integer past 64 bits": ("self.n = 1", "self.n *= 1000\nreturn x * (self.n % 7)", "'n'"),
    "results of two ranks": (
        "self.on = False",
        "self.on = not self.on\nreturn x if self.on else x[None]",
        "'on'.*shape",
    ),
    "a write to the last input": (
        "self.h = None",
        "self.h = x if self.h is None else self.h.add_(x)\nreturn self.h * 2",
        "'h'.*shares memory",
    ),
    "the last input's identity": ("self.h = None", "y = x * (x is self.h)\nself.h = x\nreturn y", "'h'.*`is`"),
    "a closure over a tensor": (
        "self.f = functools.partial(torch.zeros, 3)",
        "y, self.f = self.f(), functools.partial(torch.neg, x)\nreturn y",
        "'f'",
    ),
    "an array": ("self.a = np.zeros(3)", "self.a += 1\nreturn x + torch.tensor(self.a)", "'a'"),
    "an array through a tensor": (
        "self.a = np.zeros(3, 'f')",
        "return torch.from_numpy(self.a).add_(x)",
        "numpy array",
    ),
    "an array of objects": ("self.a = np.array([0], object)", "self.a[0] += 1\nreturn x * self.a[0]", "'a'"),
    "a file": ("import io; self.f = io.StringIO('123456789')", "return x * int(self.f.read(1))", "'f'"),
    "an array that a tensor shows": (
        "self.a = np.zeros(3, 'f'); self.t = torch.from_numpy(self.a)",
        "self.a += 1\nreturn x + self.t",
        "numpy array",
    ),
    "a tensor that an array shows": (
        "self.t = torch.zeros(3); self.a = self.t.numpy()",
        "self.t += x\nreturn torch.tensor(self.a)",
        "numpy array",
    ),
    "a layer's setting": (
        "self.n, self.act = 0, nn.LeakyReLU()",
        "self.n += 1\nself.act.negative_slope = float(self.n)\nreturn self.act(x)",
        "'n'",
    ),
    "another thread": (
        "",
        "drawn = []\nworker = threading.Thread(target=lambda: drawn.append(random.Random().random()))\n"
        "worker.start()\nworker.join()\nreturn x * drawn[0]",
        "waits for another thread",
    ),
    "a queue": ("import queue; self.q = queue.SimpleQueue()", "self.q.put(x)\nreturn self.q.get()", "reads a queue"),
    "a loader": ("self.it = iter(torch.utils.data.DataLoader(range(9)))", "return x + next(self.it)", "iterator"),
    "an iterator": ("self.it = itertools.cycle([1, 2])", "return x * next(self.it)", r"iterator.* at model.py:\d+"),
    "a generator": ("self.it = (n for n in range(99))", "return x * next(self.it)", "iterator"),
    "an iterator made by the first call": (
        "self.it = None",
        "self.it = self.it or iter([1, 1, 2, 3])\nreturn x * next(self.it)",
        "'it'",
    ),
    "random": ("", "return x + random.random()", r"random number in Python at model.py:\d+"),
    "a rare chance": ("", "return -x if random.random() < 1e-9 else x", "random number"),
    "numpy's random": ("", "return x + torch.from_numpy(np.random.randn(3))", "random number"),
    "a shuffle": ("", "order = [0, 1, 2]\nrandom.shuffle(order)\nreturn x[order]", "random"),
    "a generator of its own": ("self.rng = np.random.default_rng(0)", "return x * self.rng.random()", "random number"),
    "a generator with no seed": ("", "return x * np.random.default_rng().random()", "random number"),
    "a Random with no seed": ("", "return x * random.Random().random()", "random number"),
    "the clock": ("", "return x * (time.time() > 0)", "reads the clock"),
    "the date": ("", "return x * datetime.datetime.now().timestamp()", "reads the date"),
    "torch's seed": ("", "torch.manual_seed(0)\nreturn x + torch.randn(3)", r"seeds PyTorch's generator at model.py"),
    "a context variable": (
        "self.v = contextvars.ContextVar('v', default=0)",
        "self.v.set(self.v.get() + 1)\nreturn x * self.v.get()",
        "context variable 'v'",
    ),
}


@pytest.mark.parametrize(("setup", "body", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_state_is_refused_and_put_back(setup, body, message):
    model, x = make(setup, body), torch.ones(3)
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with pytest.raises(tcc.TccError, match=message):
        Interpreted(model, x)
    assert generators == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    if "random" not in body and "time" not in body:
        assert_same_calls(model, make(setup, body), [x, x])


SIZED = {
    "a table that grows": (
        "self.n, self.t = 0, None",
        "if x.shape[0] > self.n:\n    self.n, self.t = x.shape[0], torch.arange(x.shape[0]).cos()\n"
        "return x * self.t[: x.shape[0]]",
    ),
    "a record": ("", "self.last = x * 2\nreturn self.last + 1"),
    "the longest so far": ("self.n = 0", "self.n = max(self.n, x.shape[0])\nreturn x / self.n"),
    "the first length": ("self.n = None", "self.n = self.n or x.shape[0]\nreturn x * self.n"),
    "a running mean": (
        "self.n, self.total = 0, torch.zeros(())",
        "self.n += x.shape[0]\nself.total = self.total + x.sum()\nreturn self.total / self.n",
    ),
}


@pytest.mark.parametrize(("setup", "body"), SIZED.values(), ids=SIZED)
def test_state_follows_dynamic_sizes(setup, body):
    compiled = Interpreted(make(setup, body), torch.randn(4), ({0: Dim("n")},))
    assert_same_calls(compiled, make(setup, body), [torch.randn(n) for n in (3, 7, 2, 1, 9)])


@pytest.mark.parametrize(
    "body",
    [
        "old, self.t = x if self.t is None else self.t, x\nreturn old.sum()",
        "if self.t is None or self.t.shape[0] < x.shape[0]:\n    self.t = torch.arange(x.shape[0]) / x.shape[0]\n"
        "return x * self.t[: x.shape[0]]",
    ],
    ids=["state", "a table that depends on its length"],
)
def test_state_of_a_dynamic_shape_is_refused(body):
    with pytest.raises(tcc.TccError, match=r"'t'.*shape is dynamic"):
        Interpreted(make("self.t = None", body), torch.randn(4), ({0: Dim("n")},))


def test_a_size_of_one_that_leaves_other_state_is_refused():
    body = "if x.shape[0] == 1:\n    self.k = 2\n    return x * 1\nreturn x * self.k"
    compiled = Interpreted(make("self.k = 1", body), torch.randn(4), ({0: Dim("n")},))
    with pytest.raises(tcc.TccError, match="n != 1"):
        compiled(torch.ones(1))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = self.h0 = torch.ones(3)

    def forward(self, x):
        self.h = self.h + x
        return self.h + self.h0


class Counting(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.n, self.seen = 0, [0]

    def forward(self, x):
        self.n += 1
        self.seen[0] += 2
        return x * self.seen[0] if self.n > 3 else x + self.n


@pytest.mark.parametrize(
    ("kind", "wrap"), [(Scripted, lambda m: m), (Scripted, nn.Sequential), (Counting, lambda m: m)]
)
def test_scripted_attributes_are_state(kind, wrap):
    model, inputs = wrap(torch.jit.script(kind())), torch.randn(6, 3)
    assert_same_calls(Interpreted(model, inputs[0]), kind(), inputs)
    assert_same_calls(model, kind(), inputs)


def test_a_number_in_a_scripted_part_is_refused():
    with pytest.raises(tcc.TccError, match="from call to call"):
        Interpreted(nn.Sequential(torch.jit.script(Counting())), torch.ones(3))


FAILING = {
    "before and after": "self.n += 1\nself.h = self.h + 1\ny = self.table[x]\n"
    "self.k += 1\nreturn y + self.h * self.n * self.k",
    "with a first call": "self.n += 1\ny = self.table[x] * self.n\n"
    "self.old, y = y, y if self.old is None else self.old\nreturn y",
    "an assertion": "self.n += 1\nassert self.n != 3\nself.k += 1\nreturn self.table[x % 3] * self.n * self.k",
}


@pytest.mark.parametrize("body", FAILING.values(), ids=FAILING)
def test_a_failed_call_leaves_what_eager_does(body):
    setup = "self.n, self.k, self.h, self.old, self.table = 0, 0, torch.zeros(1), None, torch.arange(3.0)"
    module, model = tcc.compile(make(setup, body), torch.tensor([0])), make(setup, body)
    failures = 0
    for x in torch.tensor([[1], [2], [7], [2], [1]]):
        try:
            expected = model(x)
        except (IndexError, AssertionError) as error:
            failures += 1
            with pytest.raises(type(error)):
                module(x)
        else:
            assert torch.equal(module(x), expected)
    assert failures == 1


def test_what_another_thread_writes_meanwhile_is_kept():
    class Service:
        def __init__(self):
            self.results, self.count, self.scale = [], 0, 2

        def work(self):
            self.results.append(1)
            self.count += 1

        def model(self, x):
            asked.release()
            done.acquire()
            return x * self.scale

    service, asked, done = Service(), threading.Lock(), threading.Lock()
    asked.acquire(), done.acquire()
    threading.Thread(target=lambda: (asked.acquire(), service.work(), done.release())).start()
    Interpreted(service.model, torch.ones(3))
    assert (service.results, service.count) == ([1], 1)


def test_a_file_may_be_read_or_written_but_not_both(tmp_path):
    (count := tmp_path / "count").write_text("2")

    def logged(x):
        (tmp_path / "log").write_text("called")
        return x * int(count.read_text())

    assert_same_calls(Interpreted(logged, torch.ones(3)), logged, [torch.randn(3)])
    with pytest.raises(tcc.TccError, match="both reads and writes"):
        Interpreted(lambda x: x * count.write_text(count.read_text() + "0"), torch.ones(3))
    assert count.read_text() == "2"


def test_a_cache_by_dynamic_size_is_refused_only_beside_state():
    setup, axes = "self.n, self.f = 0, functools.lru_cache(lambda size: size + self.n)", ({0: Dim("n")},)
    model = make(setup, "return x * self.f(x.shape[0])")
    assert_same_calls(Interpreted(model, torch.ones(4), axes), model, [torch.ones(2), torch.ones(5)])
    with pytest.raises(tcc.TccError, match="Remove that cache"):
        Interpreted(make(setup, "self.n += 1\nreturn x * self.f(x.shape[0])"), torch.ones(4), axes)
