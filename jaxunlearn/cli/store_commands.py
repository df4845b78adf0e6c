"""`jaxunlearn fit`, `forget`, `correct`, `predict`, `log` and `verify`."""

import io
import json
import logging
import sys
from argparse import Namespace
from typing import Any

from jaxunlearn.core.errors import InputError, RequestError, listed
from jaxunlearn.store import store as stores
from jaxunlearn.store.ledger import Receipt
from jaxunlearn.store.store import Store

logger = logging.getLogger(__name__)

_SPELLING = ("columns", "decimal", "sheet")


def fit(arguments: Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if name not in ("command", "table", "store")}
    _use_compilation_cache()
    print(_line(stores.fit(arguments.table, arguments.store, **options).log()[0]))
    return 0


def forget(arguments: Namespace) -> int:
    store = Store(arguments.store)
    request = {name: [*getattr(arguments, name)] for name in ("ids", "subjects", "features")}
    if not any(request.values()) and not arguments.from_file:
        raise RequestError("Say what to forget, with --ids, --subjects, --features or --from-file.")
    if _was_served(store, arguments):
        return 0
    for path in arguments.from_file:
        kind, names = _listed_in(path, store)
        request[kind] += names
    if arguments.dry_run:
        return _show(store.preview(**request, skip_unknown=arguments.skip_unknown))
    _use_compilation_cache()
    print(_line(store.forget(**request, request_id=arguments.request_id, skip_unknown=arguments.skip_unknown)))
    return 0


def correct(arguments: Namespace) -> int:
    store = Store(arguments.store)
    if _was_served(store, arguments):
        return 0
    if arguments.dry_run:
        return _show(store.preview(corrections=arguments.table, **_spelling(arguments)))
    _use_compilation_cache()
    print(_line(store.correct(arguments.table, request_id=arguments.request_id, **_spelling(arguments))))
    return 0


def predict(arguments: Namespace) -> int:
    store = Store(arguments.store)
    _use_compilation_cache()
    predictions = store.predict(arguments.table, **_spelling(arguments))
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
        print(json.dumps(list(map(vars, receipts)), indent=1) if arguments.json else "\n".join(map(_line, receipts)))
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
        _use_compilation_cache()
    for problem in (problems := store.verify(replay=arguments.replay)):
        logger.error("%s", problem)
    if problems:
        return 1
    last, replayed = store.log()[-1], ", and a refit gives the same model" if arguments.replay else ""
    print(
        f"Every file and receipt is intact{replayed}. The last receipt, number {last.number}, has the hash {last.hash}"
    )
    return 0


def _use_compilation_cache() -> None:
    from jaxunlearn.cli.cache import use_compilation_cache

    use_compilation_cache()


def _spelling(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _SPELLING}


def _receipt(store: Store, request_id: str | None) -> Receipt | None:
    return next((each for each in store.log() if each.request_id == request_id), None)


def _was_served(store: Store, arguments: Namespace) -> bool:
    """Asked before any file is read, since a list of people may well be deleted once it has been served."""
    if _receipt(store, arguments.request_id) is None:
        return False
    named: dict[str, Any] = {name: getattr(arguments, name, ()) for name in ("ids", "subjects")}
    print(_line(store.forget(**named, request_id=arguments.request_id)))
    return True


def _listed_in(path: Any, store: Store) -> tuple[str, list[str]]:
    from jaxunlearn.tables.reader import read_keys

    settings = store._settings()
    # The subject comes last, so that it wins if one column is both.
    kinds = {settings.id or "id": "ids"} | ({settings.subject: "subjects"} if settings.subject else {})
    header, names = read_keys(path, list(kinds))
    return kinds[header or settings.subject or settings.id or "id"], names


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
        f"left {receipt.rows_left:,}; {receipt.method}, {receipt.guarantee}; hash {receipt.hash[:16]}"
    )
