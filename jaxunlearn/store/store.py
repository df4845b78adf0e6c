"""The store's public face. Arrow and JAX are imported on use, so that reading the ledger answers at once."""

import logging
import numbers
import os
import time
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxunlearn.checkpoint import atomic
from jaxunlearn.checkpoint.manifest import MANIFEST
from jaxunlearn.core.errors import InputError, StorageError, require_choice
from jaxunlearn.core.text import require_request_id
from jaxunlearn.store import checks, opening
from jaxunlearn.store.commit import commit
from jaxunlearn.store.format_1.version import ROWS
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.requests import retries
from jaxunlearn.store.requests.arguments import names_in
from jaxunlearn.store.settings import ModelName, Settings, model_options
from jaxunlearn.store.version import KEY, LEDGER, Version

if TYPE_CHECKING:
    from jaxunlearn.audit.reporting.record import Record
    from jaxunlearn.store.predictions import Predictions
    from jaxunlearn.store.requests.preview import Preview

log = logging.getLogger(__name__)

_Asked = Callable[[Version], retries.Request]


def fit(
    table: Any,
    folder: str | os.PathLike[str],
    *,
    target: str,
    id: str | None = None,
    subject: str | None = None,
    model: ModelName = "logistic",
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    text: Sequence[str] = (),
    encoder: str | os.PathLike[str] | None = None,
    missing: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    l2: float | None = None,
    shards: int | None = None,
    slices: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
) -> "Store":
    """Make a store: copy the table's rows into a new or empty folder, train on them, and start the ledger.

    Args:
        table: A CSV, TSV, Parquet or Excel file; or a DataFrame, an Arrow table or a dict of columns.
        target: The column to predict. Column names match in any case.
        id: The column that names each row. Without one, rows are numbered from 0.
        subject: The column that says whose row each is.
        model: "logistic", "svm", "ridge" or "sisa".
        drop: Columns to leave out. They are not stored.
        categorical: Columns to read as categories, whatever they hold.
        text: Columns of free text. Their terms are weighted by TF-IDF or, for SISA, hashed.
        encoder: A pretrained encoder to embed those texts instead: its name on the Hugging Face Hub, or its folder.
        missing: What stands for a missing value, besides an empty cell.
        columns, decimal, sheet: The names for a file with no header, the decimal mark, and a workbook's sheet.
        encoding: Of a text file, if it is not UTF-8.
        date_order: Whether 03/04/2021 has the day or the month first, if its column does not show that.
        l2: For a linear model; 1 by default.
        shards, slices, epochs, seed: For SISA; 8, 2, 12 and 0 by default.
    """
    start, path = time.perf_counter(), atomic.folder_at(folder)
    options = model_options(model, l2=l2, shards=shards, slices=slices, epochs=epochs, seed=seed)
    lists = names_in("missing", missing), names_in("categorical", categorical), names_in("drop", drop)
    settings = Settings(model, options, target, id, subject, *lists, text=names_in("text", text))
    if encoder is not None and not settings.text:
        raise InputError("An encoder embeds columns of free text. List them under text (--text), or leave it out.")
    _require_unused(path)
    spelling = {"columns": columns, "decimal": decimal, "sheet": sheet, "encoding": encoding, "date_order": date_order}
    from jaxunlearn.store.fitting import fitting

    step = fitting(table, settings, spelling, encoder)
    with atomic.locked(path):
        _require_unused(path)
        path.chmod(0o700)
        commit(path, None, step, None, start)
    return Store(path)


class Store:
    """A folder made by `fit`. Every call sees its latest version, so any number of processes may share it.

    A method that takes a table also takes `columns`, `decimal`, `sheet`, `encoding` and `date_order`, as in `fit`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = atomic.folder_at(folder)
        if not self.folder.is_dir() or not ((self.folder / MANIFEST).exists() or atomic.subfolders(self.folder)):
            raise StorageError(f"There is no store in {self.folder}. Check the path, or make one with fit.")

    def __repr__(self) -> str:
        return f"Store({str(self.folder)!r})"

    def forget(
        self,
        *,
        ids: Any = (),
        subjects: Any = (),
        features: Any = (),
        from_file: Any = (),
        encoding: str | None = None,
        request_id: str | None = None,
        skip_unknown: bool = False,
        leave_similar: bool = False,
        row_numbers: bool = False,
    ) -> Receipt:
        """Erase rows, people or columns from the rows, the preprocessing and the model. It is on disk on return.

        Args:
            from_file, encoding: One or more lists of names, and their encoding if it is not UTF-8.
            request_id: Your own reference, which the ledger keeps: put no name in it. If the same request has been
                served under it, nothing changes and its receipt is returned. Another request under it is refused.
            skip_unknown: Warn of ids and subjects that the store does not hold, instead of refusing the request.
            leave_similar: Keep those who are spelt like someone named, as "C-7" is like "c-7", instead of refusing.
            row_numbers: The ids are row numbers from 0, although a column or the index numbered the rows otherwise.
        """
        options = {"skip_unknown": skip_unknown, "leave_similar": leave_similar, "row_numbers": row_numbers}
        return self._serve(_erasure(ids, subjects, features, from_file, encoding=encoding, **options), request_id)

    def correct(
        self,
        table: Any,
        *,
        request_id: str | None = None,
        blanks: Literal["keep", "erase"] | None = None,
        allow_new: bool = False,
        row_numbers: bool = False,
        **spelling: Any,
    ) -> Receipt:
        """Replace values. The table has the id column, and any of the others.

        Args:
            request_id, row_numbers: As in `forget`.
            blanks: Whether a missing value keeps or erases the one in the store. By default that is refused.
            allow_new: Take a new class, a new category that is close to a known one, or a new name that differs from
                a known one only in leading zeros, instead of refusing it.
        """
        return self._serve(_correction(table, blanks, allow_new, row_numbers, spelling), request_id)

    def add(
        self,
        table: Any,
        *,
        request_id: str | None = None,
        drop: Sequence[str] = (),
        allow_new: bool = False,
        bring_back: bool = False,
        **spelling: Any,
    ) -> Receipt:
        """Add rows. The table has every column that the store holds, and new ids; without an id, rows number on.

        Args:
            request_id: As in `forget`.
            drop: Columns that the fitted table did not have, to leave out.
            allow_new: As in `correct`.
            bring_back: Take ids and subjects that were erased, or are spelt like one that was, instead of refusing.
        """
        return self._serve(_addition(table, drop, allow_new, bring_back, spelling), request_id)

    def preview(
        self,
        *,
        ids: Any = (),
        subjects: Any = (),
        features: Any = (),
        from_file: Any = (),
        skip_unknown: bool = False,
        leave_similar: bool = False,
        row_numbers: bool = False,
        corrections: Any = None,
        blanks: Literal["keep", "erase"] | None = None,
        allow_new: bool = False,
        additions: Any = None,
        drop: Sequence[str] = (),
        bring_back: bool = False,
        **spelling: Any,
    ) -> "Preview":
        """The rows that `forget` would hit, or `correct` or `add` with such a table, and the expected cost."""
        erases = from_file or any(names_in("Names", each) for each in (ids, subjects, features))
        if bool(erases) + (corrections is not None) + (additions is not None) > 1:
            raise InputError("Preview an erasure, a correction or an addition, not several at once.")
        if additions is not None:
            asked = _addition(additions, drop, allow_new, bring_back, spelling)
        elif corrections is None:
            options = {"skip_unknown": skip_unknown, "leave_similar": leave_similar, "row_numbers": row_numbers}
            asked = _erasure(ids, subjects, features, from_file, **options, **spelling)
        else:
            asked = _correction(corrections, blanks, allow_new, row_numbers, spelling)
        from jaxunlearn.store.requests.preview import preview

        return self._read(lambda now: preview(now, asked(now).step()))

    def predict(self, table: Any, **spelling: Any) -> "Predictions":
        """For a table with the input columns, in any order. Its other columns are not read, apart from the id."""
        from jaxunlearn.store.predictions import predictions

        learner, model, settings, coding = self._read(
            lambda now: (now.learner, now.model, now.settings, now.coding), lambda name: name != ROWS
        )
        found = predictions(partial(learner.outputs, model, coding), settings, coding, table, spelling)
        for name, count in found.unseen.items():
            log.warning("Unseen categories of %r count as missing, in %s of the rows.", name, f"{count:,}")
        return found

    def log(self) -> list[Receipt]:
        """Every receipt, from the fit on."""
        return self._read(lambda now: now.receipts, LEDGER.__eq__)

    def erased(self, *, subject: Any = None, id: Any = None) -> Receipt | None:
        """The receipt of the request that erased this subject's last row, or this id.

        None if there is none, or if it has been added again since.
        """
        kind, name = _one_name(subject, id)
        found = opening.read(self.folder, lambda now: _standing(now, kind, name), checked=(LEDGER, KEY).__contains__)
        # If the files of a killed request cannot be erased, the rows are still there, and no receipt may say otherwise.
        atomic.tidy(self.folder)
        return found

    def verify(self, *, replay: bool = False) -> list[str]:
        """What is wrong with the files or the chain of receipts, each by name. Empty if nothing is.

        Args:
            replay: Also fit again from the remaining rows, and compare the preprocessing and the model.
        """
        try:
            found = opening.read(self.folder, lambda now: checks.problems(now, replay=replay), checked=lambda _: False)
            if not found:
                atomic.tidy(self.folder)
        except StorageError as error:
            return [str(error)]
        return found

    def record(
        self,
        receipt: Receipt | int | str,
        *,
        subject: Any = None,
        id: Any = None,
        requested_at: date | str | None = None,
    ) -> "Record":
        """One sheet in plain words on a request. It runs `verify(replay=True)`, so it takes as long as a fit.

        Args:
            receipt: A `Receipt`; or its number, its request id, or at least 16 characters of its hash.
            subject, id: Name this person or this row on the sheet. It is refused unless the receipt erased them.
            requested_at: When the request reached you: a day, or a time with its zone. The ledger does not know.
        """
        from jaxunlearn.audit.reporting.record import request_time
        from jaxunlearn.store.records import record

        if isinstance(receipt, bool) or not isinstance(receipt, Receipt | numbers.Integral | str):
            raise InputError(f"receipt must be a Receipt, its number, its request id or its hash, not {receipt!r:.60}.")
        named = {} if subject is None and id is None else dict([_one_name(subject, id)])
        received = request_time(requested_at)
        found = opening.read(self.folder, lambda now: record(now, receipt, named, received), checked=lambda _: False)
        if found.answer != "no":
            atomic.tidy(self.folder)  # as in `erased`
        return found

    def _read(self, use: Callable[[Version], Any], checked: Callable[[str], bool] = lambda name: True) -> Any:
        value = opening.read(self.folder, use, checked=checked)
        try:
            atomic.tidy(self.folder)
        except StorageError as error:
            log.warning("%s", error)
        return value

    def _serve(self, asked: _Asked, request_id: str | None) -> Receipt:
        require_request_id(request_id)
        with atomic.locked(self.folder):
            start, now = time.perf_counter(), opening.read(self.folder, lambda now: now)
            # Before any answer: a killed request may have left the rows that it erased, or filled the disk.
            atomic.tidy(self.folder)
            if problems := checks.unnamed(now):
                raise StorageError(f"{problems[0]} Nothing was changed. Restore {self.folder} from a backup.")
            request = asked(now)
            if (served := now.receipt(request_id)) is not None:
                retries.require_same(now, served, request)
                log.warning("The request %r was served at %s. Nothing was changed now.", request_id, served.time)
                return served
            step = request.step()._replace(retries=retries.after(now, request_id, request))
            return commit(self.folder, now, step, request_id, start)


def _erasure(ids: Any, subjects: Any, features: Any, from_file: Any, **options: Any) -> _Asked:
    keys = {"id": names_in("ids", ids), "subject": names_in("subjects", subjects)}
    columns = names_in("features", features)
    files = [Path(each) for each in ([from_file] if isinstance(from_file, str | os.PathLike) else from_file)]
    from jaxunlearn.store.requests.erasures import Erasure

    return lambda now: Erasure(now, keys, columns, files, **options)


def _correction(table: Any, blanks: str | None, allow_new: bool, row_numbers: bool, spelling: dict[str, Any]) -> _Asked:
    require_choice("blanks", blanks, ("keep", "erase", None))
    from jaxunlearn.store.requests.corrections import Correction

    return lambda now: Correction(now, table, spelling, blanks, allow_new, row_numbers)


def _addition(table: Any, drop: Any, allow_new: bool, bring_back: bool, spelling: dict[str, Any]) -> _Asked:
    require_choice("bring_back", bring_back, (True, False))
    from jaxunlearn.store.requests.additions import Addition

    return lambda now: Addition(now, table, spelling, names_in("drop", drop), allow_new, bring_back)


def _standing(now: Version, kind: Any, name: str) -> Receipt | None:
    (receipt,) = now.erasures(kind, [name])
    if receipt is None or not now.ledger.has_any("returned"):
        return receipt
    from jaxunlearn.store.requests.returns import undoing  # it imports NumPy

    if (back := undoing(now, receipt, kind, name)) is not None:
        log.warning("Receipt %d erased that %s, but receipt %d added it again.", receipt.number, kind, back.number)
    return None if back else receipt


def _one_name(subject: Any, id: Any) -> tuple[str, str]:
    kind, given = ("id", id) if subject is None else ("subject", subject)
    if (subject is None) == (id is None) or len(names := names_in(kind, given)) != 1:
        raise InputError("Ask about one subject or one id.")
    return kind, names[0]


def _require_unused(folder: Any) -> None:
    if (folder / MANIFEST).exists():
        raise StorageError(
            f"{folder} is in use, and a new fit there would lose its ledger and could bring erased rows back. "
            "Choose a new or empty folder."
        )
    atomic.require_ours(folder)
    if folder.exists():
        opening.require_none_ahead(folder, 1)
