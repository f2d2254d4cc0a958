"""Holds a generator of each architecture in transformers to that library's tokens and logits, and writes the table.

python -m tests.sweeps.generators [--table docs/generation-models.md] [--resume] [CLASS ...]
"""

import argparse
import copy
import json
import sys
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

import tcc
from tcc.codegen.c import toolchain
from tcc.frontend.transformers.encoders import Encoder
from tests.sweeps.tiny_generators import ARCHITECTURES, VOCABULARY, WINDOW, tiny_model

MATCHES, REFUSED, WRONG, CRASHED, MUTE = "matches", "refused", "wrong", "crashed", "does not generate"
TOLERANCE, NEW_TOKENS = 1e-3, 6
RESULTS = Path("build/generators.json")


def calls_of(model):
    """A batch with padding, one row alone, and then a longer prompt whose start is in the cache."""
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(3, VOCABULARY - 1, (3, 2 * WINDOW + 1), generator=random)
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [3], [WINDOW + 2]])).long()
    if not model.config.is_encoder_decoder:
        alone = [{"input_ids": ids[1:2, :n], "attention_mask": mask[:1, :n]} for n in (3, ids.shape[1])]
        return [{"input_ids": ids * mask, "attention_mask": mask}, *alone]
    source = {"input_ids": ids * mask.flip(1), "attention_mask": mask.flip(1)}
    if model.main_input_name != "input_ids":
        with torch.no_grad():
            source = Encoder(model).inputs
        # Another length than the one that is traced.
        source = {name: torch.cat([x, x], 1) if len(source) > 1 else x for name, x in source.items()}
        source = {name if name == "attention_mask" else model.main_input_name: x for name, x in source.items()}
        if "attention_mask" in source:
            source["attention_mask"] = source["attention_mask"].sort(descending=True).values
    alone = {name: x[:1] for name, x in source.items()}
    ids[:, 0] = model.generation_config.decoder_start_token_id
    return [source | {"decoder_input_ids": ids[: len(source[model.main_input_name]), :1]}] + [
        alone | {"decoder_input_ids": ids[:1, :n]} for n in (2, WINDOW + 2)
    ]


def generated(model, call):
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
    made = model.generate(**call, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **options)
    return made["sequences"], torch.stack(made["logits"])


def assert_generates_alike(model, generator, expected=None):
    calls = calls_of(model)
    for call, (tokens, logits) in zip(calls, expected or [generated(model, x) for x in calls], strict=True):
        ours, our_logits = generated(generator, call)
        counted = logits.abs() < 1e4
        torch.testing.assert_close(our_logits, logits, rtol=1e-5, atol=TOLERANCE * logits[counted].std().item())
        assert ours.tolist() == tokens.tolist()


def judge(name):
    try:
        model = tiny_model(name)
        spare = copy.deepcopy(model)  # a call may change a model
        expected = [generated(spare, call) for call in calls_of(spare)]
    except Exception as error:
        return MUTE, f"{type(error).__name__}: {error}"
    try:
        generator = tcc.compile_generator(model, threads=1)
        assert_generates_alike(model, generator, expected)
    except tcc.TccError as error:
        return REFUSED, str(error).rpartition("\n")[0].replace(name, "the model") or str(error)
    except AssertionError as error:
        return WRONG, str(error)
    except Exception as error:
        return CRASHED, f"{type(error).__name__}: {error}"
    return MATCHES, " ".join([*generator.description["steps"], *generator.description["unsafe"]])


def recorded():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(name, verdict, note):
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(recorded() | {name: [verdict, " ".join(note.split())]}, indent=0))


def table(outcomes):
    def listed(names):
        return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))

    groups, causes = defaultdict(list), defaultdict(list)
    for name, kind in ARCHITECTURES.items():
        family = getattr(transformers, name).config_class.model_type
        verdict, note = outcomes.get(name, ("not run", ""))
        groups[verdict, kind if verdict == MATCHES else ""].append(family if verdict == MATCHES else name)
        if verdict not in (MATCHES, MUTE):
            causes[f"{verdict} " * (verdict != REFUSED) + note.replace("|", "/")[:200]].append(name)
    counts = Counter(outcomes.get(name, ["not run"])[0] for name in ARCHITECTURES)
    total = len(ARCHITECTURES) - counts[MUTE]
    unfinished = f"{counts['not run']} were not run. " * bool(counts["not run"])
    kinds = {"causal": "decoders", "seq2seq": "sequence to sequence", "speech": "speech"}
    lines = [
        "# Models that generate",
        "",
        f"Of the {total} causal, sequence-to-sequence and speech architectures that generate from a tiny random "
        f"configuration, {counts[MATCHES]} ({counts[MATCHES] / total:.0%}) give transformers' tokens through "
        f"`tcc.compile_generator`, {counts[REFUSED]} are refused, and {counts[WRONG] + counts[CRASHED]} are wrong. "
        f"{unfinished}`make generators` runs the sweep on the C target and writes this page. It used torch "
        f"{torch.__version__.partition('+')[0]} and transformers {transformers.__version__}.",
        "",
        f"Each model generates {NEW_TOKENS} tokens greedily in float32: in a padded batch, alone, and after a prefix "
        f"that is already cached. Sliding windows are {WINDOW} tokens, so that the texts outgrow them. A model matches "
        f"if its tokens are the same and every logit is within {TOLERANCE:g} of their standard deviation. Decoders "
        "that can also take images or sound are given text alone, which is all that their generators take. The C is "
        "built with `-O0`, to save time.",
        "",
        "| kind | model types that match |",
        "|---|---|",
        *(f"| {title} | {listed(groups[MATCHES, kind])} |" for kind, title in kinds.items()),
        "",
        "## Refused",
        "",
        "| cause | classes |",
        "|---|---|",
        *(f"| {cause} | {listed(names)} |" for cause, names in sorted(causes.items())),
        "",
        f"Not counted, since transformers did not generate from the sweep's configuration and inputs: "
        f"{listed(groups[MUTE, ''])}.",
    ]
    return "\n".join([*lines, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS", help="the models to run; all by default")
    parser.add_argument("--resume", action="store_true", help=f"skip those that match in {RESULTS}")
    parser.add_argument("--table", type=Path, help="the Markdown file to write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"there is no class {min(unknown)}; choose from {', '.join(ARCHITECTURES)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    toolchain.FLAGS = (*toolchain.FLAGS, "-O0")
    for name in (names := options.names or ARCHITECTURES):
        if not (options.resume and recorded().get(name, [""])[0] == MATCHES):
            record(name, CRASHED, "the process died")
            start = time.monotonic()
            record(name, *judge(name))
            print(f"{name} ({time.monotonic() - start:.0f} s)", *(x[:300] for x in recorded()[name]), flush=True)
    if options.table:
        options.table.write_text(table(recorded()))
    sys.exit(any(recorded()[name][0] in (WRONG, CRASHED) for name in names))


if __name__ == "__main__":
    main()
