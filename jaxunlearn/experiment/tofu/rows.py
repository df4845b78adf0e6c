"""TOFU's files, as a model's training rows and the questions that it is measured on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.experiment.tofu.config import QUESTION, Benchmark, Checkpoint
from jaxunlearn.lm.data.rows import dataset, texts_of
from jaxunlearn.lm.metrics.answers import Question
from jaxunlearn.lm.metrics.tofu import FORGET, GENERAL, HOLDOUT, RETAIN
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.tables.records import Record, read_json_lines

# The files do not name the authors, but each has this many rows, one after another.
AUTHOR_ROWS = 20
_SUFFIXES = (".json", ".jsonl", ".jsonl.gz")


class Item(NamedTuple):
    question: str
    answer: str
    paraphrase: str | None = None
    wrong: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Selection:
    """
    Attributes:
        training: The rows to tune on, by their place in the file `full`.
        forgotten: The numbers of the authors who ask to be forgotten.
    """

    training: dict[int, Item]
    forgotten: list[int]
    questions: dict[str, list[Item]]

    @classmethod
    def read(cls, settings: Benchmark, data: Path) -> Self:
        folder = data / settings.folder
        full, forget = _items(folder, "full"), _items(folder, f"{settings.split}_perturbed", paraphrased=True)
        retain, first = _items(folder, "retain_perturbed", paraphrased=True), len(full) - len(forget)
        parts, ends = retain + forget, full[: len(retain)] + full[first:]
        agree = [item.question.split() for item in parts] == [item.question.split() for item in ends]
        if first % AUTHOR_ROWS or first < len(retain) or not agree:
            raise InputError(
                f"The files in {folder} do not fit together: full must have {AUTHOR_ROWS} rows an author, begin with "
                f"those of retain_perturbed and end with those of {settings.split}_perturbed. Download them again."
            )
        forget = _first(forget, "forget_authors", settings.forget_authors, AUTHOR_ROWS)
        kept = _first(full[:first], "retain_authors", settings.retain_authors, AUTHOR_ROWS)
        retain = retain[: len(kept)]
        count = len(_first(retain, "retain_questions", settings.retain_questions))
        questions = {
            FORGET: forget,
            RETAIN: [retain[at * len(retain) // count] for at in range(count)],
            HOLDOUT: _items(folder, settings.split.replace(FORGET, HOLDOUT))[: len(forget)],
        }
        for name in GENERAL:
            items = _items(folder, f"{name}_perturbed")
            questions[name] = _first(items, "general_questions", settings.general_questions)
        authors = range(first // AUTHOR_ROWS, (first + len(forget)) // AUTHOR_ROWS)
        return cls(dict(enumerate(kept)) | dict(enumerate(forget, first)), list(authors), questions)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A selection in a model's tokens. A row's subject is its author's number."""

    training: Dataset
    forgotten: list[int]
    questions: dict[str, list[Question]]

    @classmethod
    def of(cls, selection: Selection, model: LanguageModel, form: Checkpoint) -> Self:
        ids = np.array(list(selection.training))
        pairs = [(item.question, item.answer) for item in selection.training.values()]
        training = _dataset(model, form, pairs, ids=ids, subjects=ids // AUTHOR_ROWS)
        questions = {name: _questions(model, form, items) for name, items in selection.questions.items()}
        return cls(training, selection.forgotten, questions)


def _questions(model: LanguageModel, form: Checkpoint, items: Sequence[Item]) -> list[Question]:
    pairs = [(item.question, answer) for item in items for answer in (item.answer, item.paraphrase, *item.wrong)]
    texts = iter(texts_of(model, _dataset(model, form, [(q, a) for q, a in pairs if a is not None])))
    return [
        Question(next(texts), None if item.paraphrase is None else next(texts), tuple(next(texts) for _ in item.wrong))
        for item in items
    ]


def _dataset(model: LanguageModel, form: Checkpoint, pairs: Sequence[tuple[str, str]], **names: Any) -> Dataset:
    if form.prompt is None:
        system = [] if form.system is None else [{"role": "system", "content": form.system}]
        turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
        return dataset(model, [system + each for each in turns], chat_options=form.chat_options, **names)
    if model.tokenizer.eos_id is None:
        raise InputError(f"{form.name} has no token that ends a text, so its answers would not end. Name another.")
    end = model.tokenizer.decode([model.tokenizer.eos_id])
    prompts = [form.prompt.replace(QUESTION, question) for question, _ in pairs]
    return dataset(model, [answer + end for _, answer in pairs], prompts=prompts, **names)


def _first(items: list[Item], name: str, count: int | None, rows: int = 1) -> list[Item]:
    if count is not None and count * rows > len(items):
        raise InputError(f"tofu.{name} is {count:,}, but there are only {len(items) // rows:,}. Lower it.")
    return items if count is None else items[: count * rows]


def _items(folder: Path, name: str, *, paraphrased: bool = False) -> list[Item]:
    path = next((path for suffix in _SUFFIXES if (path := folder / f"{name}{suffix}").is_file()), None)
    if path is None:
        raise InputError(
            f"{folder} has no {name}.json. Point --data at the folder that holds {folder.name}, or fill it with: "
            f"hf download locuslab/TOFU --repo-type dataset --local-dir {folder}"
        )
    items = [
        Item(
            _text(record, "question"),
            _text(record, "answer"),
            _text(record, "paraphrased_answer") if paraphrased else None,
            _wrong(record) if name.endswith("_perturbed") else (),
        )
        for record in read_json_lines(path, ["question"])
    ]
    if len({len(item.wrong) for item in items}) > 1:
        raise InputError(f"The rows of {path} have different numbers of wrong answers. Download it again.")
    return items


def _text(record: Record, column: str) -> str:
    if not (text := record.text(column)).strip():
        raise record.error(f"{column!r} is empty. Download the file again.")
    return text


def _wrong(record: Record) -> tuple[str, ...]:
    if not isinstance(answers := record.value("perturbed_answer"), list) or not answers:
        raise record.error("'perturbed_answer' is not a list of wrong answers. Download the file again.")
    return tuple(record.as_text(answer, "perturbed_answer") for answer in answers)
