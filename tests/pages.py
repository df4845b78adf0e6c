"""The manual's pages and their examples. It needs no package, so that it runs in any environment.

`python tests/pages.py PAGE WORD` runs those of the page's Python examples that have the word, in the current folder.
"""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_OURS = re.compile(r"(?:python -m )?jaxunlearn (.*?)(?: > \S+)?")


def blocks(page, language):
    """Each starts with blank lines, so that an error gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    found = [block for block in FENCE.finditer(text) if block[1] == language]
    return ["\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in found]


def shell_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for each in lines if (line := each.partition("#")[0].strip())]


def commands(page):
    """The arguments of each `jaxunlearn ...` in a shell block."""
    return [shlex.split(found[1]) for line in shell_lines(page) if (found := _OURS.fullmatch(line))]


def run_examples(page, word=""):
    """In order and in one namespace, as a reader would paste them."""
    sources = [source for source in blocks(page, "python") if word in source]
    assert sources, f"{page.name} has no such Python example"
    # A real module, because dataclasses look theirs up.
    module = sys.modules["page"] = types.ModuleType("page")
    try:
        for source in sources:
            exec(compile(source, page, "exec"), vars(module))
    finally:
        del sys.modules["page"]


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]), *sys.argv[2:])
