"""Text files, and hints for the names that people mistype in them."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from jaxunlearn.core.errors import InputError, listed


def read_text(path: Path, *, most_bytes: int) -> str:
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(f"{path} has {size:,} bytes, over the limit of {most_bytes:,} for this kind of file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start:,}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    return text


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with the choices if none is near."""
    by_fold = {each.casefold(): each for each in valid}
    if near := difflib.get_close_matches(name.casefold(), by_fold, n=1, cutoff=0.5):
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"The choices are {listed(by_fold.values(), 15)}." if by_fold else "There are none to choose from."
