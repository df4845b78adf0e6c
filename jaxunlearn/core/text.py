"""Text that people write: files, request ids, and hints for the names that they mistype."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError, listed

MOST_REQUEST_ID = 200


def read_text(path: Path, *, most_bytes: int, encoding: str | None = None) -> str:
    """The text, in UTF-8 unless `encoding` names another, with "\\n" for each line end and no byte-order mark."""
    name = encoding or "UTF-8"
    advice = "Save it as UTF-8. For a table or a list, you may instead set encoding, as to cp1252 or utf-16."
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(f"{path} has {size:,} bytes, over the limit of {most_bytes:,} for this kind of file.")
        text = path.read_text(encoding=name).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except LookupError as error:
        raise InputError(f"{name!r} is not a text encoding. Name one such as cp1252, latin-1 or utf-16.") from error
    except UnicodeError as error:
        where = f"see byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else error
        raise InputError(f"{path} is not {name} text ({where}). {advice}") from error
    if "\0" in text:
        raise InputError(f"{path} is not {name} text (it holds zero bytes). {advice}")
    return text


def typed(argument: str) -> str:
    """A command's argument as text. Under an ASCII locale, Python leaves the bytes of a UTF-8 name undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with the choices if none is near."""
    by_fold = {each.casefold(): each for each in valid}
    if near := difflib.get_close_matches(name.casefold(), by_fold, n=1, cutoff=0.5):
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"The choices are {listed(by_fold.values(), 15)}." if by_fold else "There are none to choose from."


def require_request_id(request_id: Any) -> None:
    valid = isinstance(request_id, str) and request_id.strip() and request_id.isprintable()
    if request_id is not None and not (valid and len(request_id) <= MOST_REQUEST_ID):
        raise InputError(
            f"A request id is one line of 1 to {MOST_REQUEST_ID} characters, not {request_id!r:.60}. "
            "Shorten it, or leave it out."
        )
