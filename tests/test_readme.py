"""The README's Python examples run. Also a script, for an environment that has the wheel and no pytest."""

import contextlib
import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path

README = Path(__file__).resolve().parents[1] / "README.md"


def test_the_examples_run():
    """In order and in one namespace, as a reader would paste them, in an empty folder."""
    text = README.read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^ *```python\b.*?\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE))
    assert blocks, "README.md has no Python example"
    # A real module, because dataclasses look theirs up.
    module = sys.modules["readme"] = types.ModuleType("readme")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block in blocks:
            # Blank lines first, so that a traceback gives the README's own line numbers.
            source = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
            exec(compile(source, README, "exec"), vars(module))


if __name__ == "__main__":
    test_the_examples_run()
    print("The README's examples ran.")
