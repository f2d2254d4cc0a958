"""The examples for torchrun, on two gloo processes over loopback, give what one eager process gives."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import tcc
from examples import distributed_training


def torchrun(example, *arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = Path(distributed_training.__file__).with_name(example)
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TCC_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, *launcher, script, *arguments]
    result = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def test_sharded_inference_keeps_every_row_in_order(tmp_path):
    model, x, _ = distributed_training.make_problem()
    tcc.compile(model, x[:4]).save(tmp_path / "model.tcc")
    np.save(tmp_path / "rows.npy", x[:19].numpy())
    torchrun("sharded_inference.py", "model.tcc", "rows.npy", "results.npy", folder=tmp_path)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "results.npy")), model(x[:19]))


def test_data_parallel_training_follows_eager_training_on_the_whole_batch(tmp_path):
    torchrun("distributed_training.py", "weights.pt", folder=tmp_path)
    model, x, labels = distributed_training.make_problem()
    distributed_training.train(model, model, x, labels)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert len(list(tmp_path.glob("cache/**/*.so"))) >= 2, "tcc built no forward and backward pass"
