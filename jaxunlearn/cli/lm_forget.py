"""`jaxunlearn lm forget`: check everything, then load, unlearn and write."""

import argparse
import dataclasses
import logging
import sys
import tempfile
import unicodedata
from itertools import product
from pathlib import Path
from typing import NamedTuple

import jaxunlearn as ju
from jaxunlearn import lm
from jaxunlearn.checkpoint.atomic import folder_at
from jaxunlearn.cli import cache, lm_report
from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.hub.writing import require_new
from jaxunlearn.lm.data.conversations import conversation_texts
from jaxunlearn.lm.data.passages import Passage, is_table, places, read_passages
from jaxunlearn.lm.data.rows import as_dataset, plain_texts
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.unlearning.methods import TextMethod
from jaxunlearn.training.placement import local_mesh

log = logging.getLogger(__name__)

_SETTINGS = ("steps", "learning_rate", "max_perplexity_increase", "thresholds", "batch_tokens")
_FAILURES = {
    "target_not_reached": "Some texts are not forgotten. Raise --steps, --learning-rate or --max-perplexity-increase.",
    "utility_lost": "The perplexity rose by more than the budget. Lower --learning-rate, or pass --retain.",
}
_EDIT_FAILURES = {
    "target_not_reached": "Some texts are not forgotten. Raise --steps, or try another --seed.",
    "utility_lost": "The perplexity rose by more than the budget. Pass --retain, or mark the spans to forget.",
}
_GRADIENT_FLAGS, _EDIT_FLAGS = ("learning_rate", "thresholds"), ("reference", "earlier")


class _File(NamedTuple):
    path: Path
    passages: list[Passage]

    @property
    def ids(self) -> list[str]:
        """Distinct across files, and what a user needs to see in an error from the library."""
        return [f"{self.path}, {each.place}" for each in self.passages]


def forget(arguments: argparse.Namespace, classes: dict[str, str]) -> int:
    """`classes` has the name in `ju.lm` of each --method."""
    method = _method(arguments, classes)
    out = _destination(arguments.out, [each for each in (arguments.model, arguments.base, arguments.reference) if each])
    files = _read(arguments, method)
    target = files["forget"]

    if arguments.method is None and isinstance(method, TextMethod):
        log.info("Using grad-diff, since the default, span-edit, takes no %s", _given(arguments, _GRADIENT_FLAGS))
    cache.use_compilation_cache()
    log.info("Loading %s", arguments.model)
    mesh = local_mesh()
    model = lm.load(arguments.model, dtype=arguments.dtype, revision=arguments.revision, mesh=mesh, base=arguments.base)
    if arguments.no_merge and not has_adapter(model):
        raise InputError(f"--no-merge writes an adapter alone, but {arguments.model} is a whole model. Leave it out.")
    data = _dataset(model, [files[role] for role in ("forget", "retain") if role in files])
    if isinstance(method, lm.SpanEdit):
        reference = None if arguments.reference is None else lm.load(arguments.reference, dtype=model.dtype, mesh=mesh)
        earlier = _dataset(model, [files["earlier"]]) if "earlier" in files else None
        method = dataclasses.replace(method, reference=reference, earlier=earlier)
    else:
        _announce_waits(method, has_retain="retain" in files)
    result = ju.unlearn(
        model,
        data,
        ju.Request.rows(target.ids),
        method,
        seed=arguments.seed,
        mesh=mesh,
        validation=_dataset(model, [files["validation"]]),
        progress=sys.stderr.isatty(),
        throw=False,
    )

    passages = dict(zip(target.ids, target.passages, strict=True))
    report = lm_report.report(result, passages, files["earlier"].passages if "earlier" in files else [], arguments)
    if saves := result.status in ("ok", "unchecked") and result.diagnostics["steps"] > 0:
        lm.save(result.model, out, merge=False if arguments.no_merge else None)
    lm_report.write(report, out if saves else require_new(out))
    print(lm_report.summary(report), flush=True)
    log.info("Wrote %s, %s and %s to %s", lm_report.JSON, lm_report.CSV, "the model" if saves else "no model", out)
    if result.status == "ok":
        return 0
    failures = _EDIT_FAILURES if isinstance(method, lm.SpanEdit) else _FAILURES
    advice = result.diagnostics.get("note") or failures[result.status]
    log.error("The run ended with the status %r. %s Another run needs a new --out.", result.status, advice)
    return 3 if saves else 1


def _announce_waits(method: TextMethod, *, has_retain: bool) -> None:
    """Generating can take longer than all the steps, and --steps does not limit it."""
    if method.thresholds is None:
        log.info("The thresholds come from generating text, which can take minutes; --thresholds skips that")
    if method.retain is not None and not has_retain:
        log.info("The model will write its own retain texts, which can take minutes; --retain skips that")


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> str:
    return " and ".join("--" + name.replace("_", "-") for name in names if getattr(arguments, name) is not None)


def _method(arguments: argparse.Namespace, classes: dict[str, str]) -> lm.SpanEdit | TextMethod:
    require_count("--seed", arguments.seed, least=0)
    of_gradients, of_edit = _given(arguments, _GRADIENT_FLAGS), _given(arguments, _EDIT_FLAGS)
    chosen = arguments.method or ("grad-diff" if of_gradients and not of_edit else "span-edit")
    if unused := of_gradients if chosen == "span-edit" else of_edit:
        raise InputError(f"--method {chosen} does not take {unused}. Leave that out, or choose another method.")
    settings = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    try:
        return getattr(lm, classes[chosen])(**settings)
    except InputError as error:
        message = str(error)
        for name in settings:
            message = message.replace(name, "--" + name.replace("_", "-"))
        raise InputError(message) from error


def _destination(out: Path, models: list[str]) -> Path:
    """A fault is found now, and not after an hour of work. The check leaves nothing behind."""
    try:
        if any(source.is_dir() and folder_at(out).is_relative_to(source) for source in map(folder_at, models)):
            raise InputError(f"--out {out} is in the model's own folder, which is never changed. Choose a new folder.")
        folder = require_new(out)
        tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
    except OSError as error:
        raise InputError(f"Cannot make the folder {out}: {error.strerror}. Choose another --out.") from error
    return folder


def _read(arguments: argparse.Namespace, method: lm.SpanEdit | TextMethod) -> dict[str, _File]:
    paths = {role: path for role in ("forget", "earlier", "retain", "validation") if (path := getattr(arguments, role))}
    if "retain" in paths and isinstance(method, TextMethod) and method.retain is None:
        raise InputError(f"--method {arguments.method} uses no retain texts. Leave out --retain, or use grad-diff.")
    if arguments.column is not None and not any(map(is_table, paths.values())):
        raise InputError("--column is given, but every file is plain text. End a table's name in .csv or .jsonl.")
    options = {name: getattr(arguments, name) for name in ("column", "split", "encoding")}
    marked = ("forget", "earlier")
    files = {role: _File(path, read_passages(path, **options, spans=role in marked)) for role, path in paths.items()}
    _require_distinct_ids(files["forget"])
    for role, other in (*product(("retain", "validation"), marked), ("validation", "retain")):
        if role in files and other in files:
            _require_apart(files[role], role, files[other], other)
    for role, (path, passages) in files.items():
        unit = "rows" if is_table(path) else "the whole file" if arguments.split == "file" else arguments.split
        log.info(
            "Read %s %s %s from %s (%s)", f"{len(passages):,}", role, "text" + "s" * (len(passages) > 1), path, unit
        )
    return files


def _require_distinct_ids(file: _File) -> None:
    seen: dict[str, str] = {}
    for passage in file.passages:
        if passage.id and (first := seen.setdefault(passage.id, passage.place)) != passage.place:
            raise InputError(f"{file.path} has the same id at {first} and {passage.place}. Give each text its own.")


def _require_apart(file: _File, role: str, other: _File, other_role: str) -> None:
    """Spacing aside. The same answer to two different prompts is two texts."""
    wholes = {_plain(each.prompt + each.text): each.place for each in other.passages}
    bodies = {_plain(each.text): each.place for each in other.passages}
    shared = {}
    for each in file.passages:
        body = _plain(each.text)
        if twin := wholes.get(_plain(each.prompt + each.text)) or (wholes if each.prompt else bodies).get(body):
            shared[each.place] = twin
    if shared:
        raise InputError(
            f"A {role} text cannot also be {'an' if other_role == 'earlier' else 'a'} {other_role} text, but "
            f"{file.path} ({places(list(shared))}) repeats "
            f"{other.path} ({places(list(shared.values()))}). Remove it from one of them."
        )


def _plain(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())


def _dataset(model: lm.LanguageModel, files: list[_File]) -> ju.Dataset:
    texts = []
    for file in files:
        own, spans = file.passages, [each.spans for each in file.passages]
        if own[0].messages:
            texts += conversation_texts(model, [each.messages for each in own], file.ids, spans=spans)
        else:
            texts += plain_texts(model, [each.text for each in own], [each.prompt for each in own], spans, file.ids)
    return as_dataset(texts, [each for file in files for each in file.ids])
