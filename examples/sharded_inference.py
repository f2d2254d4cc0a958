"""Runs one saved module over the rows of a large array, shared among the processes that torchrun starts.

torchrun --nproc-per-node 2 examples/sharded_inference.py model.tcc rows.npy results.npy

The module has one input and one output, whose first axes are the batch. Every machine must see the first two paths.
"""

import argparse

import numpy as np
import torch.distributed as dist

import tcc


def run_in_batches(module: tcc.Module, rows: np.ndarray) -> list[np.ndarray]:
    """The last batch is filled up by repeating rows, so that a module of a fixed batch size takes it."""
    shape, results = module.example_shapes[0], []
    for start in range(0, len(rows), shape[0]):
        batch = rows[start : start + shape[0]]
        (result,) = module.run(np.resize(batch, (shape[0], *batch.shape[1:])))
        results.append(result[: len(batch)])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("module", "rows", "results"):
        parser.add_argument(name)
    parser.add_argument("--threads", type=int, default=1, help="for each process")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, count = dist.get_rank(), dist.get_world_size()
    # Both are mapped, so the processes of a machine share the weights and each reads only its own rows.
    module, rows = tcc.load(arguments.module, threads=arguments.threads), np.load(arguments.rows, mmap_mode="r")
    shards: list | None = [None] * count if rank == 0 else None
    dist.gather_object(run_in_batches(module, np.array_split(rows, count)[rank]), shards)
    if shards:
        np.save(arguments.results, np.concatenate([batch for shard in shards for batch in shard]))
        print(f"wrote {len(rows)} results from {count} processes to {arguments.results}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
