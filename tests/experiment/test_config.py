import dataclasses
from pathlib import Path
from typing import Any

import pytest

import jaxunlearn as ju
from jaxunlearn.experiment.config.file import read_config
from jaxunlearn.experiment.config.methods import NoUpdate

VALID = """
[data]
kind = "arrays"
x = "x.npy"
y = "y.npy"
holdout = 0.3
[model]
kind = "linear"
l2 = 2
[[requests]]
kind = "rows"
count = 3
[[methods]]
name = "linear.FirstOrder"
settings = { rate = 0.5 }
"""


def read(tmp_path, text):
    (tmp_path / "c.toml").write_bytes(text.encode())
    return read_config(tmp_path / "c.toml")


def test_settings_reach_the_method_from_a_file_saved_on_windows(tmp_path):
    config = read(tmp_path, "\ufeff" + VALID.replace("\n", "\r\n"))
    assert config.methods[0].build() == ju.linear.FirstOrder(0.5)
    assert (config.model.l2, config.data.holdout) == (2, 0.3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[model]", "[modle]", "Unknown key 'modle'. Did you mean 'model'"),
        ("l2", "L2", "model: Unknown key 'L2'. Did you mean 'l2'"),
        ("count", "cuont", r"requests\[0\]: Unknown key 'cuont'. Did you mean 'count'"),
        ("0.3", '{ x = "a", yy = "b" }', r"data.holdout: Unknown key 'yy'. Did you mean 'y'"),
        ("rate", "rat", "no setting 'rat'. Did you mean 'rate'"),
        ("rate = 0.5", "", "needs settings = { rate"),
        ("0.5", "-1", r"methods\[0\]: rate must be"),
        ("linear.FirstOrder", "FirstOrder", "Did you mean 'linear.FirstOrder'"),
        ("linear.FirstOrder", "linear.fit", "Unknown method"),
        ("linear.FirstOrder", "default", "takes no settings"),
        ("settings = { rate = 0.5 }", "settings.rate = 1\n[[methods]]\nname = 'deep.Scrub'", "not 'deep.Scrub'"),
        ('"linear"\nl2 = 2', '"network"\nname = "resnet"\nepochs = 1', "Did you mean 'resnet18'"),
        ('"linear"\nl2 = 2', '"network"\nname = "mlp"\nepochs = 1', "needs settings = { sizes"),
        ('"linear"\nl2 = 2', '"network"\nname = "vgg"\nepochs = 1\nsettings.dept = 11', "Did you mean 'depth'"),
        ('"linear"\nl2 = 2', '"network"\nname = "nowhere_at_all:net"\nepochs = 1', "PYTHONPATH"),
        ('"linear"\nl2 = 2', '"network"\nname = "json:detect_encoding"\nepochs = 1', r"must take \(classes"),
        ('"rows"', '"row"', "Did you mean 'rows'"),
        ('kind = "rows"', 'knid = "rows"', "'kind' is missing; the keys here are 'knid'"),
        ('y = "y.npy"', "", "data: The key 'y' is missing"),
        ("l2 = 2", "l2 = true", "model.l2: .* not True"),
        ("l2 = 2", "l2 = 2,5", "not valid TOML.*line 9"),
        ("0.3", "30", "data.holdout: .*less than 1"),
        ("count = 3", "", "Say what to forget"),
        ("count = 3", "ids = []\ncount = 3", "Say what to forget"),
        ("count = 3", 'ids = "u7"', "must be a list"),
        ('"rows"', '"corrections"', "needs new values"),
        ("[[requests]]", "[requests]", "double brackets"),
        ("[model]", "[audit]\nreference = 2\n[model]", "audit: Unknown key 'reference'. Did you mean 'references'"),
        ("[model]", "[audit]\nshadows = 5\n[model]", "even and at least 4"),
        ("[model]", "[audit]\nshadows = 4\nreferences = 0\n[model]", "references = 0"),
        ("[model]", "[audit]\nreruns = 2\nreferences = 5\n[model]", "2 reruns and 6 references, not 2 and 5"),
        ("[model]", "[audit]\ncache = 'kept'\n[model]", "audit.cache keeps networks"),
        ("settings", "optimizer.kind = 'adam'\nsettings", "no setting 'optimizer'"),
        ("settings", 'label = "retrain"\nsettings', "its own label"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(ju.InputError, match=message):
        read(tmp_path, VALID.replace(old, new))


@pytest.mark.parametrize(
    "line",
    [
        "a = " + "[" * 100_000 + "]" * 100_000,
        "a = " + "{a = " * 100_000 + "1" + "}" * 100_000,
        "a = " + "[" * 101 + "]" * 101,
        "a." * 2000 + "a = 1",
        "[" + '"a" . ' * 2000 + "a]",
        "a = " + "1" * 5000,
    ],
    ids=["lists", "tables", "just over", "key", "header", "digits"],
)
def test_a_config_that_would_overflow_the_parser_is_refused(tmp_path, line):
    with pytest.raises(ju.InputError, match="the limit"):
        read(tmp_path, f"{VALID}{line}\n")


@dataclasses.dataclass(frozen=True)
class Trains(NoUpdate):
    optimizer: Any
    max_steps: int


def test_an_optimizer_and_a_bound_reach_a_method(tmp_path):
    entry = f'[[methods]]\nname = "{__name__}:Trains"\nsettings.max_steps = 7\n'
    optimizer = 'optimizer = { kind = "sgd", learning_rate = 0.25, weight_decay = 0.5 }'
    method = read(tmp_path, VALID + entry + optimizer).methods[1].build()
    update, _ = method.optimizer.update(1.0, method.optimizer.init(2.0), 2.0)
    assert (update, method.max_steps) == (-0.5, 7)


def test_a_config_extends_one_that_extends_another(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.toml").write_text(VALID)
    network = '[model]\nkind = "network"\nname = "vgg"\nepochs = 3\nsettings.depth = 11\noptimizer.momentum = 0.5\n'
    network += 'optimizer.kind = "sgd"\n[[methods]]\nname = "default"'
    (tmp_path / "base" / "b.toml").write_text(f'extends = "a.toml"\nseed = 4\n{network}')
    child = '[model]\nname = "resnet18"\nsettings.width = 8\noptimizer.learning_rate = 0.25\n[data]\nx = "z.npy"'
    config = read(tmp_path, f'extends = "base/b.toml"\n{child}')
    assert (config.seed, config.data.x, config.data.y, config.requests[0].count) == (4, "z.npy", "y.npy", 3)
    assert (config.model.epochs, config.model.settings, len(config.methods)) == (3, {"width": 8}, 1)
    assert (config.model.optimizer.momentum, config.model.optimizer.learning_rate) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ('"b.toml"', "circle: .*c.toml -> .*b.toml -> .*c.toml"),
        ('"no.toml"', "c.toml extends 'no"),
        ("3", "not a file"),
    ],
)
def test_a_parent_that_cannot_be_read_is_named(tmp_path, parent, message):
    (tmp_path / "b.toml").write_text('extends = "./c.toml"')
    with pytest.raises(ju.InputError, match=message):
        read(tmp_path, f"extends = {parent}\n{VALID}")


@pytest.mark.parametrize("name", ["adult", "diabetes", "drebin"])
def test_the_shipped_configs_compare_the_papers_methods(name):
    config = read_config(Path(__file__).parents[2] / "configs" / f"{name}.toml")
    built = [type(entry.build()) for entry in config.methods]
    assert built == [ju.linear.Finetune, ju.linear.FirstOrder, ju.linear.SecondOrder, ju.linear.Newton]


@pytest.mark.parametrize("name", ["starting_kit", "class_removal", "poisoning"])
def test_a_full_size_config_compares_all_that_the_small_one_does(name):
    small, full = (read_config(Path(__file__).parents[2] / "configs" / f"{name}{end}.toml") for end in ("", "_full"))
    assert {entry.title for entry in small.methods} <= {entry.title for entry in full.methods}
    assert ("JPEG" in small.note, full.data.train.kind) == (True, "tfds")
    assert small.audit.references < full.audit.references == 8
    if name == "class_removal":
        assert {entry.name for entry in full.methods} == {"default", *(f"deep.{each}" for each in ju.deep.__all__)}
