"""The manual stays true: its examples and commands run, its links resolve and its reference is current."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import shlex
import sys
import tomllib
from collections import Counter
from importlib import import_module
from unittest import mock

import pytest

import jaxunlearn as ju
from docs import make_api
from jaxunlearn.cli import cache, main
from jaxunlearn.experiment.config.file import read_config
from tests import stand_ins
from tests.pages import FENCE, PAGES, ROOT, blocks, commands, run_examples, shell_lines
from tests.test_package import SURFACE

# The only blocks that this file does not run, by page and language.
BLOCKS_ELSEWHERE = {
    ("lm_exact.md", "python3"): "tests/lm/test_ensemble.py runs it, since it needs PyTorch",
    ("storage.md", "text"): "it draws a folder",
    ("api.md", "text"): "they are docstrings, whose examples run as doctests",
}
# The only other commands, by how they start.
COMMANDS_ELSEWHERE = {
    ("make ", ".ci/run", "python -m benchmarks --size"): "CI runs them, and the benchmarks at the smoke size",
    ("python -m benchmarks.",): "they take real data and hours, so only their arguments are checked",
    ("pip install",): "the accelerators' extras need their hardware; tests/installed.py has the others",
    ("hf download",): "it needs the Hugging Face Hub",
}
# These are only parsed here. tests/installed.py runs the first, and the others are for several machines.
SERVERS = [["flower", "run"], ["flower", "server"], ["flower", "client"]]
# What a section of a config is completed with.
TEXTS = 'model = { kind = "pretrained", encoder = "a" }'
NETWORK = 'model = { kind = "network", name = "cnn", epochs = 1 }'
SECTIONS = {
    "data": 'data = { kind = "sklearn", name = "digits" }',
    "requests": 'requests = [{ kind = "rows", count = 1 }]',
    "methods": 'methods = [{ name = "default" }]',
}


def over(pages):
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(ROOT)) for page in pages])


def having(language):
    return [page for page in PAGES if blocks(page, language)]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


@contextlib.contextmanager
def only_parsing():
    """Requires that arguments are parsed, and stops there."""
    parse = argparse.ArgumentParser.parse_args

    def stop(parser, arguments=None):
        parse(parser, arguments)
        sys.exit("parsed")

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop), pytest.raises(SystemExit, match="parsed"):
        yield


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "use_compilation_cache", lambda: None)
    return tmp_path


@over(having("python"))
def test_the_examples_run(page, folder):
    stand_ins.prepare(page, folder, "python")
    run_examples(page)


@over([page for page in PAGES if commands(page)])
def test_the_commands_run(page, folder):
    stand_ins.prepare(page, folder, "sh")
    for arguments in commands(page):
        with only_parsing() if arguments[:2] in SERVERS else contextlib.nullcontext():
            assert main(arguments) == 0, arguments


@over(having("toml"))
def test_whole_configs_run_and_their_sections_are_valid(page, folder):
    path = folder / "config.toml"
    (folder / "poisoning.toml").write_text(f"extends = '{ROOT / 'configs' / 'poisoning.toml'}'")
    for source in blocks(page, "toml"):
        given = tomllib.loads(source)
        sections = SECTIONS | {"model": TEXTS if given.get("data", {}).get("kind") == "texts" else NETWORK}
        missing = [text for name, text in sections.items() if name not in given and "extends" not in given]
        path.write_text("\n".join([*missing, source]), encoding="utf-8")
        read_config(path)
        if sections.keys() <= given.keys():
            assert main(["run", str(path), "--out", "out"]) == 0


@over(having("json"))
def test_the_sample_files_are_read(page, folder):
    for source in blocks(page, "json"):
        (folder / "texts.jsonl").write_text(source.strip(), encoding="utf-8")
        assert len(ju.lm.read_texts("texts.jsonl")) == len(source.strip().splitlines())


@pytest.mark.parametrize(
    "line", [line for page in PAGES for line in shell_lines(page) if re.match("python -m benchmarks.* -", line)]
)
def test_a_benchmark_takes_its_arguments(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", words := shlex.split(line)[2:])
    assert all((ROOT / word).exists() for word in words if word.endswith(".toml"))
    with only_parsing():
        import_module(words[0] if "." in words[0] else "benchmarks.__main__").main()


@over(PAGES)
def test_no_example_is_passed_over(page):
    languages = {block[1] for block in FENCE.finditer(page.read_text(encoding="utf-8"))}
    assert {(page.name, each) for each in languages - {"python", "sh", "toml", "json"}} <= BLOCKS_ELSEWHERE.keys()
    own = [line for line in shell_lines(page) if not any(map(line.startswith, COMMANDS_ELSEWHERE))]
    assert len(own) == len(commands(page)), own


@over(PAGES)
def test_the_links_resolve(page):
    def resolves(target):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        return path.exists() and (not anchor or anchor in anchors(path))

    assert [target for target in links(page) if not resolves(target)] == []


def test_the_readme_lists_every_page():
    linked = {ROOT / target.partition("#")[0] for target in links(PAGES[0])}
    assert set(PAGES[1:]) - linked == set()


def test_the_api_page_is_current():
    current = (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == make_api.page()
    assert current, "docs/api.md differs from the docstrings: run `make docs`"


@pytest.mark.parametrize("package", SURFACE)
def test_the_api_page_has_the_public_surface(package):
    """The page is read from source text, so compare its names and parameters with the real objects."""
    assert package in make_api.PACKAGES
    module, found = import_module(package), make_api.public(package)
    names = [name for name in SURFACE[package].split() if f"{package}.{name}" not in SURFACE]
    assert sorted(title.rpartition(".")[2] for title in found) == sorted(names)
    for title, definition in found.items():
        real = getattr(module, title.rpartition(".")[2])
        if dataclasses.is_dataclass(real):
            shown = [text.partition(":")[0] for text in make_api.constructor(definition) if text != "*"]
            hidden = {name for kind in real.__mro__ for name in make_api.INTERNAL.get(kind.__name__, ())}
            assert shown == [
                name for name in inspect.signature(real).parameters if name[0] != "_" and name not in hidden
            ]
