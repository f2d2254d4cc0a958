"""Races generators against llama.cpp, and Whisper against transformers. First `prepare`, and then `run`."""

import argparse
from pathlib import Path

from benchmarks.generation.prepare import LARGE, PRECISIONS, SMALL, WHISPER, prepare
from benchmarks.generation.race import JOBS, Race


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("step", choices=["prepare", "run"])
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--folder", type=Path, default=Path("build/generation"), help="for about 14 GB of models")
    for name, choices in {"models": [SMALL, LARGE, WHISPER], "precisions": list(PRECISIONS), "jobs": JOBS}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    if given.step == "prepare":
        prepare(given.folder, given.peer, given.models, given.precisions)
        return
    race = Race(given.folder, given.peer, given.threads, given.rounds, given.jobs)
    for section in race.report(given.models, given.precisions):
        print(section, end="\n\n", flush=True)


main()
