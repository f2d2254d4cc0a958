"""Times distilgpt2's decoding in each precision, and prints a Markdown table.

The precisions take turns, so that they share whatever else the machine is doing.
"""

import argparse
from functools import partial

from transformers import AutoModelForCausalLM

import tcc
from benchmarks.turns import take_turns, token_seconds

_PROMPT = 8
_PRECISIONS = (None, "bf16", "int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    generators = [tcc.compile_generator(model, precision=each, threads=options.threads) for each in _PRECISIONS]
    seconds = take_turns(*(partial(token_seconds, each, _PROMPT) for each in generators), rounds=options.rounds)
    print("| precision | ms a token | speed-up |\n|---|--:|--:|")
    for precision, each in zip(_PRECISIONS, seconds, strict=True):
        print(f"| {precision or 'float32'} | {each * 1e3:.2f} | {seconds[0] / each:.2f}× |")


if __name__ == "__main__":
    main()
