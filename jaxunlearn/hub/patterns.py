"""Regular expressions from a downloaded file, which may be written so that matching them never ends."""

import math
import re
from functools import cache
from time import process_time
from typing import Any

from jaxunlearn.core.extras import require_extra

MOST_SECONDS = 5.0
_MOST_COPIES = 10_000


class Patterns:
    """Matches as `re` does. Once all its matches together have taken too long, it raises a TimeoutError."""

    def __init__(self) -> None:
        self._compiled, self._end = cache(_compiled), process_time() + MOST_SECONDS

    def match(self, pattern: str, text: str, *, whole: bool = False) -> Any:
        compiled, left = self._compiled(pattern), max(self._end - process_time(), 0)
        try:
            return (compiled.fullmatch if whole else compiled.match)(text, timeout=left)
        except TimeoutError:
            raise TimeoutError(f"matching {pattern!r:.80} took over the limit of {MOST_SECONDS:g} s") from None


def _compiled(pattern: str) -> Any:
    """`regex` has a time limit, but none on compiling, in which it writes out what must be repeated."""
    re.compile(pattern)
    if "\n" in pattern:  # after which a count could follow a comment
        raise re.error(f"{pattern!r:.80} has a line break")
    bare = "".join(pattern.split())
    if math.prod(int(count) + 1 for count in re.findall(r"\{(\d+)", bare)) * 2 ** bare.count(")+") > _MOST_COPIES:
        raise OverflowError(f"{pattern!r:.80} repeats over the limit of {_MOST_COPIES:,} times")
    regex = require_extra("regex", "lm")
    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise re.error(str(error)) from error
