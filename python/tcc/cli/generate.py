"""`tcc generate`: answers a prompt, or holds a chat."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tcc.cli.opening import open_generator
from tcc.cli.options import Threads
from tcc.cli.terminal import report
from tcc.cli.texts import input_lines, read_input
from tcc.relay_ir.errors import TccError


def generate(
    model: Annotated[Path, typer.Argument(metavar="FOLDER", help="A generator that `tcc convert` saved.")],
    prompt: Annotated[
        str | None, typer.Argument(help="The text, or - for all of standard input. Without it, each line is a message.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option("-n", "--max-new-tokens", min=1, help="For each answer.")] = 512,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="One of the model's chat templates.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Sample. With 0, take the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from so many tokens, or with 0 from all.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from the likeliest share.")] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample above this share of the best.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(min=0.01, help="Above 1, repeats are rarer.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    beams: Annotated[int | None, typer.Option(min=1, help="Search with beams, and print at the end.")] = None,
    threads: Threads = None,
) -> None:
    """Generate text from a prompt, or hold a chat.

    Settings that are left out are those of the model's generation config. In a chat, Ctrl-C stops an answer and Ctrl-D
    ends the chat.
    """
    from tcc.cli.conversation import Conversation, PromptError

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if settings:
        settings = {"do_sample": False} if temperature == 0 else settings | {"do_sample": True}
    others = {"repetition_penalty": repetition_penalty, "seed": seed, "num_beams": beams}
    settings |= {name: value for name, value in others.items() if value is not None}
    if raw and (system is not None or template):
        raise typer.BadParameter("--system and --template need the chat template", param_hint="--raw")

    conversation = Conversation(open_generator(model, threads), settings, max_new_tokens, system, raw, template)
    if prompt is not None:
        if not conversation.answer(read_input() if prompt == "-" else prompt):
            raise KeyboardInterrupt
        return
    is_typed, was_whole, skipped = bool(sys.stdin) and sys.stdin.isatty(), True, 0
    for line in input_lines():
        try:
            is_whole = conversation.answer(line)
        except PromptError as error:
            report("error", str(error))
            skipped += 1
            continue
        # A pipe has no Ctrl-D, so two interruptions in a row stand for it.
        if not (is_typed or is_whole or was_whole):
            raise KeyboardInterrupt
        was_whole = is_whole
    if skipped and not is_typed:
        raise TccError(f"{skipped} of the lines got no answer.\nThe errors above say why.")
