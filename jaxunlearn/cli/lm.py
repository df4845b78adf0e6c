"""`jaxunlearn lm forget`: its arguments. The work is in `lm_forget.py`, which imports JAX."""

import argparse
from pathlib import Path
from typing import Any

from jaxunlearn.core.text import typed

METHODS = {
    "span-edit": "SpanEdit",
    "grad-diff": "GradDiff",
    "gradient-ascent": "GradientAscent",
    "npo": "Npo",
    "sim-npo": "SimNpo",
    "dpo": "Dpo",
    "rmu": "Rmu",
    "undial": "Undial",
    "wga": "Wga",
    "sat-imp": "SatImp",
    "ce-u": "CeU",
    "pdu": "Pdu",
    "jens-un": "JensUn",
}

_FILES = """A table (.csv, .tsv, .parquet, .xlsx and the like) or a JSON or JSONL file has a text in each row, in the
column "text", or a conversation in the column "messages", of which the assistant's turns count. It may have the columns
"id", "prompt" and "span", which marks the part to forget. Any other file is plain text, in which one text is a
paragraph: the lines between blank ones. A file has at most 64 MiB and 200,000 texts, each of at most 1,000,000
characters. The exit status is 0 for success and 2 for bad input. It is 1, and only the report is written, if a text is
not forgotten or the perplexity rose too far. It is 3 if the model is written, but the measures cannot confirm it. See
docs/lm_command.md."""


def register(commands: Any) -> None:
    about = "unlearning for language models"
    group = commands.add_parser("lm", help=about, description=about, allow_abbrev=False)
    inner = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    about = "make a Hugging Face model forget the texts of a file"
    forget = inner.add_parser("forget", help=about, description=about, epilog=_FILES, allow_abbrev=False)
    forget.set_defaults(command=_forget)
    about = "a Hugging Face name or folder, of a model or a LoRA adapter; it is never changed"
    forget.add_argument("model", metavar="MODEL", help=about)
    forget.add_argument("--revision", metavar="NAME", help="a branch, tag or commit of a model on the Hub")
    forget.add_argument("--base", metavar="MODEL", help="for an adapter, in place of the base that it names")

    add = forget.add_argument_group("files").add_argument
    add("--forget", type=Path, metavar="F", required=True, action=_Once, help="the texts to forget")
    about = "texts that the model never saw, for the target and the perplexity"
    add("--validation", type=Path, metavar="F", required=True, action=_Once, help=about)
    about = "texts to hold the model on (default: samples from the model)"
    add("--retain", type=Path, metavar="F", action=_Once, help=about)
    about = "the texts of earlier requests, which are checked too, and removed again if need be"
    add("--earlier", type=Path, metavar="F", action=_Once, help=about)
    add("--out", type=Path, metavar="DIR", required=True, help="a new or empty folder, for the model and the report")
    about = "the column of the texts in every table (default: text, or else messages)"
    add("--column", type=typed, metavar="NAME", help=about)
    about = "what one text is in a plain text file (default: paragraphs)"
    add("--split", choices=("paragraphs", "lines", "file"), default="paragraphs", help=about)
    add("--encoding", metavar="NAME", help="of every text file (default: UTF-8)")
    about = "write an adapter alone; by default it is merged, since its base may still know the texts"
    add("--no-merge", action="store_true", help=about)
    add("--quote", action="store_true", help="put the forgotten texts in the report")

    add = forget.add_argument_group("method").add_argument
    add("--method", choices=METHODS, help="default: span-edit, or grad-diff with --learning-rate or --thresholds")
    about = "a model with the same tokenizer that never saw the texts; by default its losses are estimated"
    add("--reference", metavar="MODEL", help=about)
    add("--steps", type=int, metavar="N", help="the most updates (default: 100 for span-edit, and 200 for the others)")
    add(
        "--learning-rate", type=float, metavar="RATE", help="of Adam (default: 5e-05, or ten times that for an adapter)"
    )
    about = "how far, over all requests, the perplexity may rise (default: 0.1, which is 10 %%)"
    add("--max-perplexity-increase", type=float, metavar="SHARE", help=about)
    about = "between 0 and 1, in place of the means over the validation texts"
    add("--thresholds", type=float, nargs=2, metavar=("MA", "EL"), help=about)
    add("--dtype", choices=("float32", "bfloat16"), help="of the weights (default: float32)")
    add("--batch-tokens", type=int, metavar="N", help="the size of a micro-batch; lower it to save memory")
    add("--seed", type=int, metavar="N", default=0, help="default: 0")


class _Once(argparse.Action):
    """By default the last of two files would win, and the texts of the first would stay in the model."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} is given twice, and takes one file. Put all its texts in one.")
        setattr(namespace, self.dest, values)


def _forget(arguments: argparse.Namespace) -> int:
    from jaxunlearn.cli.lm_forget import forget

    return forget(arguments, METHODS)
