"""Writing a report's file, all at once or not at all."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxunlearn.checkpoint.staging import replace_file
from jaxunlearn.core.errors import InputError

_PAGE = re.compile(rb"Made by jaxunlearn\.</p>\s*</footer>\s*</main>\s*</body>\s*</html>\s*$")
_JSON = re.compile(
    rb'\{\s*"format_version": \d+,\s*'
    rb'("verdict": "\w+",\s*"summary": |"note": [^\n]*\s*"reports": |"answer": "\w+",\s*"question": )'
)
_MOST_BYTES = 2**28


def earlier_contents(path: Path) -> bytes:
    """Enough of a file to tell who wrote it."""
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, _MOST_BYTES))


def is_report(content: bytes) -> bool:
    return bool(_JSON.match(content) or _PAGE.search(content))


def format_of(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f'path must be a file name, such as "report.html", not {type(path).__name__}.')
    if (suffix := Path(path).suffix.lower()) not in (".html", ".json"):
        raise InputError(f'Cannot tell the format of {os.fspath(path)!r}. End the name with ".html" or ".json".')
    return suffix


def write(path: str | os.PathLike[str], *, page: Callable[[], str], contents: Callable[[], Any]) -> None:
    """Write `page()` or `contents()`, as the path's suffix says. Only a report or an empty file is replaced."""
    text = page() if format_of(path) == ".html" else json.dumps(contents(), allow_nan=False)
    try:
        target = Path(os.path.realpath(Path(path).expanduser()))
        if target.is_file() and (earlier := earlier_contents(target)) and not is_report(earlier):
            raise InputError(f"{target} is not a jaxunlearn report, and would be lost. Choose another name.")
        # A label read from a file name can hold a lone surrogate, which UTF-8 has no bytes for.
        replace_file(target, f"{text}\n".encode(errors="backslashreplace"))
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot write {os.fspath(path)!r}: {getattr(error, 'strerror', None) or error}. Choose a file in a folder "
            "that exists, that you may write to and that has room."
        ) from error
