"""A config file, read and checked before any work."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import Field

from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.limits import MOST_NESTING, parsed
from jaxunlearn.core.text import read_text, suggestion
from jaxunlearn.experiment.config.audit import AuditSettings
from jaxunlearn.experiment.config.benchmark import BenchmarkSettings
from jaxunlearn.experiment.config.data import DataKind
from jaxunlearn.experiment.config.methods import (
    DEFAULT,
    NO_UPDATE,
    RETRAIN,
    RETRAIN_HEAD,
    MethodEntry,
    require_distinct_titles,
)
from jaxunlearn.experiment.config.models import ModelKind
from jaxunlearn.experiment.config.requests import RequestKind, combined, named
from jaxunlearn.experiment.config.section import Section
from jaxunlearn.experiment.config.split import Split

MOST_BYTES = 2**22
SEEDS = 2**31
_Kind = TypeVar("_Kind", bound=Section)
# Found before parsing, since tomllib's time and memory grow with the square of a key's parts.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MOST_NESTING}}}""")


class Seeded(Section):
    note: str | None = None
    seed: Annotated[int, Field(ge=0, lt=SEEDS)] = 0

    def seeded(self, seed: int | None) -> Self:
        """With that seed, if one is given."""
        if seed is None:
            return self
        require_count("seed", seed, least=0, most=SEEDS - 1)
        return self.model_copy(update={"seed": int(seed)})


class Config(Seeded):
    repeats: Annotated[int, Field(ge=0, le=1000)] = 5
    data: DataKind
    model: ModelKind
    requests: Annotated[list[RequestKind], Field(min_length=1)]
    methods: Annotated[list[MethodEntry], Field(min_length=1, max_length=50)]
    audit: AuditSettings = AuditSettings()
    benchmark: BenchmarkSettings | None = None

    @property
    def retrain_title(self) -> str:
        return RETRAIN_HEAD if self.model.kind == "pretrained" else RETRAIN

    def split(self, folder: Path, *, progress: bool) -> Split:
        """The rows as the model takes them. `folder` is where the paths start."""
        split = self.data.load(folder, named(self.requests, folder), self.seed)
        if self.model.kind != "pretrained":
            return self.model.prepared(split, self.seed)
        # Embedding is slow, so a mistake in the request should show first.
        combined(self.requests, split, folder, self.seed).resolve(split.training)
        return self.model.embedded(split, folder, progress=progress)

    @pydantic.model_validator(mode="after")
    def _require_what_a_sweep_can_do(self) -> Self:
        if self.benchmark is None:
            return self
        if self.benchmark.counts and not any(getattr(entry, "count", None) for entry in self.requests):
            raise ValueError("benchmark.counts replaces the count of a request, but none has one. Give one a count.")
        others = self.audit.model_dump(exclude={"references"}, exclude_defaults=True)
        if others and self.audit.references:
            raise ValueError(f"With [benchmark], the audit takes only references. Leave out {listed(others)}.")
        return self

    @pydantic.model_validator(mode="after")
    def _require_distinct_titles(self) -> Self:
        require_distinct_titles([NO_UPDATE, self.retrain_title, *(entry.title for entry in self.methods)])
        return self

    @pydantic.model_validator(mode="after")
    def _require_rows_that_the_model_takes(self) -> Self:
        if self.model.kind == "pretrained" and self.data.kind not in ("texts", "images"):
            raise ValueError(f'A pretrained model takes data of the kind "texts" or "images", not {self.data.kind!r}.')
        if self.data.kind == "texts" and self.model.kind != "pretrained":
            raise ValueError(f'Texts need a model of the kind "pretrained", not {self.model.kind!r}.')
        return self

    @pydantic.model_validator(mode="after")
    def _require_what_suits_the_model(self) -> Self:
        family, is_federated = self.model.family, self.model.kind == "federated"
        ours = [entry.name for entry in self.methods if not (entry.is_own or (entry.pooled and is_federated))]
        if others := [name for name in ours if name.partition(".")[0] not in (family, DEFAULT)]:
            advice = ' To let a deep method read the clients\' rows, give it pooled = "all".' if is_federated else ""
            raise ValueError(
                f"A {self.model.kind} model takes {DEFAULT!r} and the {family}.* methods, not {listed(others)}.{advice}"
            )
        if not is_federated and any(entry.pooled for entry in self.methods):
            raise ValueError(f"pooled is for a federated model, not a {self.model.kind} one. Leave it out.")
        if self.audit.cache is not None and self.model.kind != "network":
            raise ValueError(
                f"audit.cache keeps networks, and {self.model.kind} models are always fitted anew. Leave it out."
            )
        return self


def read_config(path: Path) -> Config:
    return validated(Config, path)


def is_tofu(path: Path) -> bool:
    return "tofu" in _extended(path)


def validated(kind: type[_Kind], path: Path) -> _Kind:
    document = _extended(path)
    try:
        return kind.model_validate(document)
    except pydantic.ValidationError as error:
        problems = dict.fromkeys(_explained(problem, document) for problem in error.errors())
        raise InputError("\n  ".join([f"{path} is not a valid config.", *list(problems)[:10]])) from error


def _extended(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's tables, laid over those of the file that it extends."""
    document, chain = _document(path), (*children, path)
    if (name := document.pop("extends", None)) is None:
        return document
    if not isinstance(name, str) or not os.path.isfile(parent := path.parent / name):  # noqa: PTH113 (never raises)
        raise InputError(f"{path} extends {name!r:.200}, which is not a file. Give a path from its own folder.")
    if any(map(parent.samefile, chain)):
        raise InputError(f"Configs extend each other in a circle: {' -> '.join(map(str, (*chain, parent)))}.")
    if len(chain) > MOST_NESTING:
        raise InputError(f"{chain[0]} extends more files than the limit of {MOST_NESTING}.")
    return _merged(_extended(parent, chain), document)


def _merged(parent: Any, child: Any) -> Any:
    """Tables merge, but not those of another kind, nor `settings`, which belong to one network or method."""
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    if "kind" in parent and child.get("kind", parent["kind"]) != parent["kind"]:
        return child
    return parent | {key: new if key == "settings" else _merged(parent.get(key), new) for key, new in child.items()}


def _document(path: Path) -> dict[str, Any]:
    text = read_text(path, most_bytes=MOST_BYTES)
    if _LONG_KEY.search(text):
        raise InputError(f"{path} has a dotted key with more parts than the limit of {MOST_NESTING}.")
    try:
        return dict(parsed(text, tomllib.loads))
    except tomllib.TOMLDecodeError as error:
        advice = 'Text takes straight quotes, paths take "/", and numbers take a decimal point.'
        raise InputError(f"{path} is not valid TOML: {error}. {advice}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a valid config: {error}.") from error


def _explained(problem: Any, document: Any) -> str:
    given, context = problem["input"], problem.get("ctx", {})
    match problem["type"]:
        case "value_error":
            message = str(context["error"])
        case "missing":
            message = f"The key {problem['loc'][-1]!r} is missing."
        case "union_tag_not_found":
            message = f"The key 'kind' is missing; the keys here are {listed(given, 15) or 'none'}."
        case "union_tag_invalid":
            kinds = context["expected_tags"].replace("'", "").split(", ")
            message = f"Unknown kind {context['tag']!r}. {suggestion(context['tag'], kinds)}"
        case "list_type" if isinstance(given, dict) and len(problem["loc"]) == 1:
            message = f"This is a list, so head each entry with double brackets: [[{problem['loc'][0]}]]."
        case _:
            message = f"{problem['msg']}, not {given!r:.60}."
    place = _place(problem["loc"], document)
    return f"{place}: {message}" if place else message


def _place(steps: tuple[int | str, ...], node: Any) -> str:
    """The path in the user's file. Pydantic's also holds the names of union members."""
    place = ""
    for step in steps:
        if isinstance(node, list) and isinstance(step, int):
            place, node = f"{place}[{step}]", node[step]
        elif isinstance(node, dict) and step in node:
            place, node = f"{place}.{step}", node[step]
    return place.removeprefix(".")
