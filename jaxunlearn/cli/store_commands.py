"""`jaxunlearn fit`, `forget`, `correct`, `add`, `predict`, `log`, `verify` and `record`."""

import contextlib
import io
import json
import logging
import sys
from argparse import Namespace
from typing import Any

from jaxunlearn.checkpoint import atomic
from jaxunlearn.cli import streams
from jaxunlearn.core.errors import InputError, RequestError, StorageError, listed
from jaxunlearn.store import opening, store as stores
from jaxunlearn.store.ledger import SHORT_HASH, Receipt, exported
from jaxunlearn.store.store import Store
from jaxunlearn.store.version import SETTINGS

logger = logging.getLogger(__name__)


def fit(arguments: Namespace) -> int:
    if arguments.model == "sisa" or arguments.encoder is not None:
        _use_compilation_cache()
    return _confirm(stores.fit(arguments.table, arguments.store, **_options(arguments)).log()[0])


def forget(arguments: Namespace) -> int:
    store = Store(arguments.store)
    if not (arguments.ids or arguments.subjects or arguments.features or arguments.from_file):
        raise RequestError("Say what to forget, with --ids, --subjects, --features or --from-file.")
    if _is_trial(store, arguments):
        return _show(store.preview(**_options(arguments)))
    _prepare(store, embeds=False)
    return _confirm(store.forget(request_id=arguments.request_id, **_options(arguments)))


def correct(arguments: Namespace) -> int:
    store = Store(arguments.store)
    if _is_trial(store, arguments):
        return _show(store.preview(corrections=arguments.table, **_options(arguments)))
    _prepare(store)
    return _confirm(store.correct(arguments.table, request_id=arguments.request_id, **_options(arguments)))


def add(arguments: Namespace) -> int:
    store = Store(arguments.store)
    if _is_trial(store, arguments):
        return _show(store.preview(additions=arguments.table, **_options(arguments)))
    _prepare(store)
    return _confirm(store.add(arguments.table, request_id=arguments.request_id, **_options(arguments)))


def predict(arguments: Namespace) -> int:
    store = Store(arguments.store)
    _prepare(store)
    predictions = store.predict(arguments.table, **_options(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # it is a file, and an id must not be respelt for a terminal
    predictions.write_csv(sys.stdout)
    return 0


def log(arguments: Namespace) -> int:
    store = Store(arguments.store)
    asked = {name: value for name in ("request_id", "subject", "id") if (value := getattr(arguments, name)) is not None}
    if len(asked) > 1:
        raise InputError("Pass only one of --request-id, --subject and --id.")
    if not asked:
        receipts = store.log()
        print(
            json.dumps(list(map(exported, receipts)), indent=1) if arguments.json else "\n".join(map(_line, receipts))
        )
        return 0
    found = _receipt(store, asked["request_id"]) if "request_id" in asked else store.erased(**asked)
    if found is None:
        logger.error("The ledger has no receipt for that %s.", next(iter(asked)).replace("_", " "))
        return 1
    print(found.to_json() if arguments.json else _line(found))
    return 0


def verify(arguments: Namespace) -> int:
    store = Store(arguments.store)
    if arguments.replay:
        _prepare(store)
    for problem in (problems := store.verify(replay=arguments.replay)):
        logger.error("%s", problem)
    if problems:
        return 1
    last, replayed = store.log()[-1], ", and a refit gives the same model" if arguments.replay else ""
    print(
        f"Every file and receipt is intact{replayed}. The last receipt, number {last.number}, has the hash {last.hash}"
    )
    return 0


def record(arguments: Namespace) -> int:
    store, out = Store(arguments.store), arguments.out
    if out is not None:
        from jaxunlearn.audit.reporting.files import format_of

        format_of(out)
        if atomic.folder_at(out).is_relative_to(store.folder):
            raise InputError(f"{out} is inside the store, which must hold nothing else. Choose another --out.")
    _prepare(store)
    found = store.record(**_options(arguments))
    if out is not None:
        found.save(out)
    print(found if out is None else f"{found.question} {found.headline}")
    return 1 if found.answer in ("no", "cannot_tell") else 0


def _prepare(store: Store, *, embeds: bool = True) -> None:
    """Only networks are compiled, and importing JAX would take longer than most other requests."""
    with contextlib.suppress(StorageError):  # the command itself will say what is wrong
        settings = opening.read(store.folder, lambda now: now.settings, checked=SETTINGS.__eq__)
        if settings.model == "sisa" or (embeds and settings.encoder is not None):
            _use_compilation_cache()


def _use_compilation_cache() -> None:
    from jaxunlearn.cli.cache import use_compilation_cache

    use_compilation_cache()


def _options(arguments: Namespace) -> dict[str, Any]:
    """The flags, which have the names of the Python keywords."""
    apart = ("command", "table", "store", "request_id", "dry_run", "out")
    return {name: value for name, value in vars(arguments).items() if name not in apart}


def _receipt(store: Store, request_id: str | None) -> Receipt | None:
    return next((each for each in store.log() if each.request_id == request_id), None)


def _is_trial(store: Store, arguments: Namespace) -> bool:
    """Under an id that has been served, the request itself changes nothing, and is the truer trial."""
    return arguments.dry_run and _receipt(store, arguments.request_id) is None


def _confirm(receipt: Receipt) -> int:
    """The work is done and on disk, so it has not failed if its receipt cannot be printed."""
    try:
        print(_line(receipt), flush=True)
    except OSError as error:
        streams.drop_unwritten()
        logger.warning("Done, but standard output cannot be written (%s). The receipt: %s", error, _line(receipt))
    return 0


def _show(preview: Any) -> int:
    share = "" if preview.share_retrained is None else f", {preview.share_retrained:.0%} of a fit's training"
    print(f"Rows hit: {preview.rows:,}, with the ids {listed(preview.ids, 20)}")
    print(f"Rows left: {preview.rows_left:,}")
    print(f"Method: {preview.method}, {preview.guarantee}")
    print(f"Expected cost: about {preview.seconds:.1f} s{share}")
    print("Nothing was changed.")
    return 0


def _line(receipt: Receipt) -> str:
    features = f", columns {listed(receipt.features, 20)}" if receipt.features else ""
    return (
        f"{receipt.number}  {receipt.time}  {receipt.request_id}  {receipt.action}: rows {receipt.rows:,}{features}, "
        f"left {receipt.rows_left:,}; {receipt.method}, {receipt.guarantee}; hash {receipt.hash[:SHORT_HASH]}"
    )
