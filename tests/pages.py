"""The manual's pages and their examples. As a script it runs the README's first, with a wheel and no pytest."""

import contextlib
import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """Each starts with blank lines, so that an error gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    found = [block for block in FENCE.finditer(text) if block[1] in languages]
    return ["\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in found]


def run_examples(page, most=None):
    """In order and in one namespace, as a reader would paste them."""
    sources = blocks(page, "python", "py")[:most]
    assert sources, f"{page.name} has no Python example"
    # A real module, because dataclasses look theirs up.
    module = sys.modules["page"] = types.ModuleType("page")
    try:
        for source in sources:
            exec(compile(source, page, "exec"), vars(module))
    finally:
        del sys.modules["page"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run_examples(ROOT / "README.md", most=1)  # the others need an extra
    print("The README's first example ran.")
