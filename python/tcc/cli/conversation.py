"""Gives a generator one message after another, and prints its answers as they come."""

import io
import sys
import time
from typing import Any

from tcc.cli.terminal import inert, report
from tcc.generation.generator import Generator
from tcc.generation.text import TextStream
from tcc.relay_ir.errors import TccError

_ANSWERS_SHARE = 4  # old turns are dropped once less than this part of the context is left


class PromptError(TccError):
    """One message cannot be answered, though the next may be."""


class Conversation:
    """With a chat template, each message follows those before it. Without one, each stands alone."""

    def __init__(
        self,
        generator: Generator,
        settings: dict[str, Any],
        most_tokens: int,
        system: str | None,
        raw: bool,
        template: str | None,
    ) -> None:
        if generator.is_encoder_decoder and (main := generator.module.methods["encode"].inputs[0].name) != "input_ids":
            raise TccError(
                f"this generator takes {main}, not text.\n"
                "Open it in Python with tcc.load, and call generate as examples/transcribe.py does."
            )
        if (tokenizer := generator.tokenizer) is None:
            raise TccError(
                "this generator carries no tokenizer.\nConvert a model that has one, or pass tokenizer= to "
                "tcc.compile_generator. In Python, generate takes token ids."
            )
        self._is_chat = not raw and bool(tokenizer.chat_template or template)
        if system is not None and not self._is_chat:
            raise TccError("the model has no chat template, and so no system prompt.\nPut that text in the prompt.")
        self._generator, self._tokenizer, self._template, self._most = generator, tokenizer, template, most_tokens
        self._settings = settings | {"num_return_sequences": 1, "return_dict_in_generate": False}
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def answer(self, message: str) -> bool:
        """False if Ctrl-C stopped it. What was said by then stays in the conversation."""
        generator, printer = self._generator, None
        try:
            ids = self._prompt(message)
            continues = not (self._is_chat or generator.is_encoder_decoder)
            printer = _Printer(self._tokenizer.stream(ids if continues else ()))
            start = 1 if generator.is_encoder_decoder else len(ids)
            count = min(self._most, generator.max_length - start)
            is_streamed = ((generator.generation_config | self._settings).get("num_beams") or 1) == 1
            streamer = printer if is_streamed else None
            settings = self._settings | {"attention_mask": [[1] * len(ids)], "max_new_tokens": count}
            tokens = generator.generate([ids], streamer=streamer, **settings)[0, start:]
        except KeyboardInterrupt:
            if printer:
                self._finish(message, printer)
            return False
        if not is_streamed:
            printer.show(tokens.tolist())
        self._finish(message, printer)
        ends = generator.generation_config.get("eos_token_id")
        if len(tokens) == count and tokens[-1] not in (ends if isinstance(ends, list) else [ends]):
            limit = "the limit of --max-new-tokens" if count == self._most else "the end of the model's context"
            report("note", f"the answer was cut off at {limit}.")
        return True

    def _prompt(self, message: str) -> list[int]:
        limit = self._generator.max_length
        ids, turns = self._encode(message, self._turns), self._turns
        if len(ids) > limit - (room := min(self._most, limit // _ANSWERS_SHARE)):
            # The cache is of no use after this, so enough goes to leave room for several turns.
            while turns and len(ids) > (limit - room) // 2:
                ids = self._encode(message, turns := turns[2:])
        if len(ids) >= limit:
            raise PromptError(
                f"the prompt has {len(ids)} tokens, and the model's context holds {limit} with the answer.\n"
                "Shorten it, or convert the model with a greater --max-length if it allows one."
            )
        if not ids:
            raise PromptError("the prompt is empty.\nGive some text to start from.")
        if dropped := (len(self._turns) - len(turns)) // 2:
            report("note", f"the context is full, so the model forgets the first {dropped} of the chat's turns.")
        self._turns = turns
        return ids

    def _encode(self, message: str, turns: list[dict[str, str]]) -> list[int]:
        if not self._is_chat:
            return self._tokenizer.encode(message)
        messages = [*self._system, *turns, {"role": "user", "content": message}]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, chat_template=self._template)

    def _finish(self, message: str, printer: "_Printer") -> None:
        text = printer.finish()
        if self._is_chat:
            self._turns += [{"role": "user", "content": message}, {"role": "assistant", "content": text}]


class _Printer:
    """A streamer for `generate`, which puts the prompt first and then each new token."""

    def __init__(self, stream: TextStream) -> None:
        self._stream, self._has_prompt = stream, False
        self._pieces: list[str] = []
        self._count, self._start = 0, time.perf_counter()
        self._times: list[float] = []

    def put(self, ids: Any) -> None:
        if self._has_prompt:
            self.show(ids.tolist())
        self._has_prompt = True

    def end(self) -> None:
        """`finish` does the work, since an answer may also end in an interruption."""

    def show(self, tokens: list[int]) -> None:
        self._times.append(time.perf_counter())
        self._count += len(tokens)
        self._write("".join(map(self._stream.add, tokens)))

    def finish(self) -> str:
        """Ends the line, reports the speed, and gives the whole text."""
        self._write(self._stream.finish())
        print(flush=True)
        if self._times:
            first, last, count = self._times[0], self._times[-1], self._count
            rate = (count - 1) / (last - first) if last > first else count / (last - self._start)
            speed = f"{count} token{'s' * (count != 1)}, {rate:.1f} tokens a second"
            print(f"{speed}, the first after {first - self._start:.2f} s", file=sys.stderr)
        return "".join(self._pieces)

    def _write(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            print(inert(piece), end="", flush=True)
