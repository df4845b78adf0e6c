"""The manual stays true: its examples run, its commands parse, its links resolve and its reference is current."""

import argparse
import dataclasses
import inspect
import re
import shlex
import shutil
import tomllib
from collections import Counter
from importlib import import_module

import pytest

from docs import make_api
from jaxunlearn.cli import main
from jaxunlearn.experiment.config.file import read_config
from tests.lm.conftest import chat_folder, tiny_folder  # noqa: F401
from tests.pages import FENCE, PAGES, ROOT, blocks, run_examples
from tests.pretrained.conftest import distilbert_folder, text_folder  # noqa: F401
from tests.pretrained.images.conftest import resnet_folder  # noqa: F401
from tests.test_package import SURFACE

# The fixture whose tiny random model stands in for each pretrained one.
PRETRAINED = {
    "EleutherAI/gpt-neo-125m": "tiny_folder",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "chat_folder",
    "sentence-transformers/all-MiniLM-L6-v2": "text_folder",
    "distilbert/distilbert-base-uncased": "distilbert_folder",
    "timm/resnet18.a1_in1k": "resnet_folder",
}


def over(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def commands(page):
    """The arguments of each `jaxunlearn ...` in a shell block, up to any pipe or redirection."""
    lines = "".join(blocks(page, "sh", "bash", "shell")).replace("\\\n", " ")
    found = re.findall(r"^(?:\w+=\S+ )*(?:\S*python -m |\S*/)?jaxunlearn (.*?)(?: [|>&;].*)?$", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


@over([page for page in PAGES if blocks(page, "python", "py")])
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for name, fixture in PRETRAINED.items():
        if any(name in source for source in blocks(page, "python", "py")):
            # A folder of that name comes before the hub.
            shutil.copytree(request.getfixturevalue(fixture), name)
    run_examples(page)


@over([page for page in PAGES if commands(page)])
def test_the_commands_parse(page, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_only(parser, arguments):
        parse(parser, arguments)
        return argparse.Namespace(command=lambda arguments: 0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_only)
    for arguments in commands(page):
        assert main(arguments) == 0
        assert all((ROOT / word).exists() for word in arguments if word.startswith(("configs/", "examples/")))


@over([page for page in PAGES if blocks(page, "toml")])
def test_the_configs_are_valid(page, tmp_path):
    for source in blocks(page, "toml"):
        if {"data", "model", "requests"} <= tomllib.loads(source).keys():
            (tmp_path / "config.toml").write_text(source, encoding="utf-8")
            read_config(tmp_path / "config.toml")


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
