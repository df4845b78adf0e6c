import ast
import runpy

import pytest

from tests.pages import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("own_*.py")), ids=lambda path: path.name)
def test_an_extension_uses_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("jaxunlearn"))


def test_the_own_loop_forgets_its_digit_and_no_other():
    names = runpy.run_path(str(ROOT / "examples" / "own_loop.py"))
    right, forgotten = names["right"], names["y"] == 3
    assert right[forgotten].mean() < 0.02
    assert right[~forgotten].mean() > 0.95


def test_the_own_model_keeps_its_guarantee_through_a_save(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_model.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("NearestMean(650 weights, exact (bitwise))\n")
