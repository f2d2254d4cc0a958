"""Chats with SmolLM2. The first run compiles it to chat.tcc, and later runs need neither torch nor transformers.

python examples/chat.py "What is a compiler?" "Name one."
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tcc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("chat.tcc")
MOST_TOKENS = 256


class Printer:
    """`generate` gives a streamer the prompt, and then each new token."""

    def __init__(self, tokenizer: Any) -> None:
        self.stream, self.has_prompt = tokenizer.stream(), False

    def put(self, ids: Any) -> None:
        if self.has_prompt:
            print(self.stream.add(ids.item()), end="", flush=True)
        self.has_prompt = True

    def end(self) -> None:
        print(self.stream.finish())


def chat(generator: Any, questions: Iterable[str]) -> list[dict[str, str]]:
    tokenizer, messages = generator.tokenizer, []
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        # Only the tokens that the last call did not see are read again.
        tokens = generator.generate([ids], max_new_tokens=MOST_TOKENS, streamer=Printer(tokenizer))
        answer = tokenizer.decode(tokens[0, len(ids) :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    return messages


def main(questions: list[str]) -> None:
    if not FOLDER.exists():
        tcc.compile_generator(NAME, precision="int8").save(FOLDER)
    chat(tcc.load(FOLDER), questions or sys.stdin)


if __name__ == "__main__":
    main(sys.argv[1:])
