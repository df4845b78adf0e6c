"""Heads on a pretrained encoder, through a config."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from benchmarks.random_encoder import write_text_encoder
from jaxunlearn.cli import main
from jaxunlearn.experiment.config.file import Config, read_config
from jaxunlearn.experiment.run import Experiment
from jaxunlearn.pretrained.encoder import Encoder

pytestmark = pytest.mark.usefixtures("quick_reports")

DATA = {"kind": "texts", "train": "train.csv", "test": "test.csv", "text": "text", "target": "intent"}
MODEL = {"kind": "pretrained", "encoder": "tiny", "settings": {"features": 64}}
TOML = """repeats = 0
data = { kind = "texts", train = "train.csv", text = "text", target = "intent", subject = "who", rows = 30 }
model = { kind = "pretrained", encoder = "tiny", head = "logistic" }
audit = { references = 0 }
requests = [{ kind = "subjects", names = ["p3"] }, { kind = "classes", labels = ["film"] }]
methods = [{ name = "default" }]
"""


def table(seed, rows):
    rng, intents = np.random.default_rng(seed), np.repeat(["card", "film", "lost"], rows // 3)
    texts = [f' my {intent},\n"{rng.integers(10_000)}" ' for intent in intents]
    return pd.DataFrame({"text": texts, "intent": intents, "who": [f"p{row % 15}" for row in range(rows)]})


TRAIN, TEST = table(0, 60), table(1, 30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("texts")).joinpath("tiny").mkdir()
    write_text_encoder(folder / "tiny")
    TRAIN.to_csv(folder / "train.csv", index=False)
    TEST.to_csv(folder / "test.csv", index=False)
    TRAIN.assign(text=TRAIN.text.where(TRAIN.index != 0)).to_csv(folder / "blank.csv", index=False)
    return folder


@pytest.fixture
def embedded(monkeypatch):
    """Every row that an encoder is given."""
    rows, embed = [], Encoder.embed
    monkeypatch.setattr(
        Encoder, "embed", lambda self, data, **rest: rows.extend(data.read()) or embed(self, data, **rest)
    )
    return rows


def config(**changes):
    plain = {"data": DATA, "model": MODEL, "requests": [{"kind": "rows", "ids": list(range(0, 60, 5))}]}
    return Config(
        **plain | {"repeats": 1, "audit": {"references": 2}, "methods": [{"name": "pretrained.Refit"}]} | changes
    )


def test_a_run_embeds_each_text_once_and_gives_the_head_of_the_raw_rows(folder, embedded):
    comparison = Experiment.load(config(seed=3), folder).run()
    assert embedded == [*TRAIN.text, *TEST.text]
    original, refit, retrain = comparison.results["methods"]
    assert (refit["method"], refit["guarantee"]["kind"], retrain["label"]) == (
        "pretrained.Refit",
        "exact",
        "retrain head",
    )
    assert refit["distance"] < 1e-6 < original["distance"]
    kept = TRAIN[TRAIN.index % 5 > 0]
    model = ju.pretrained.fit(
        ju.pretrained.load(folder / "tiny"), ju.Dataset(kept.text, kept.intent), features=64, seed=3
    )
    expected = ju.audit.per_sample_loss(model, ju.Dataset(TEST.text, TEST.intent))
    assert_allclose(comparison.losses["pretrained.Refit"], expected, atol=1e-6)


@pytest.mark.parametrize(("more", "written"), [("", "results.json"), ("benchmark = { rows = [25] }", "timings.json")])
def test_the_command_says_what_its_retrain_leaves_out(more, written, folder, tmp_path, capsys):
    (tmp_path / "run.toml").write_text(TOML + more)
    assert main(["run", str(tmp_path / "run.toml"), "--data", str(folder), "--out", str(tmp_path / "out")]) == 0
    assert "retrain head" in (output := " ".join(capsys.readouterr().out.split()))
    results = (tmp_path / "out" / written).read_text()
    assert "my card" not in results
    if not more:
        assert "Embedded 30 texts in" in output
        assert "speed-ups leave out the embedding" in output
        assert json.loads(results)["embedding_seconds"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"kind": "linear"}}, 'need a model of the kind "pretrained"'),
        ({"data": {"kind": "sklearn", "name": "iris"}}, '"texts" or "images"'),
        ({"model": MODEL | {"head": "logistic"}}, "logistic head has no setting 'features'"),
        ({"model": MODEL | {"settings": {"l2": -1}}}, "l2 must be"),
        ({"model": MODEL | {"settings": {"seed": 1}}}, "seed from the run"),
        ({"data": DATA | {"holdout": 0.3}}, "Leave out test or holdout"),
        ({"data": DATA | {"test": "./train.csv"}}, "names the training file"),
        ({"data": DATA | {"train": "blank.csv"}}, "row 2, column 'text' has no value"),
        ({"data": DATA | {"text": "intent"}}, "cannot also be the text"),
        ({"requests": [{"kind": "rows", "ids": [99]}]}, "not in the data"),
        ({"requests": [{"kind": "features", "count": 1}]}, "Texts have no columns"),
        ({"requests": [{"kind": "corrections", "ids": [1], "x": {"text": "new"}}]}, "Texts have no columns"),
    ],
)
def test_mistakes_show_before_anything_is_embedded(changes, message, folder, embedded):
    with pytest.raises(ValueError, match=message):
        Experiment.load(config(**changes), folder)
    assert not embedded


def test_images_with_poisoned_labels(tmp_path, monkeypatch):
    top_row = SimpleNamespace(width=8, embed=lambda data, **options: data.read()[:, 0, :, 0] / 255)
    monkeypatch.setattr(ju.pretrained, "load", lambda name, **options: top_row)
    for seed, name in enumerate(("train", "test")):
        x = np.random.default_rng(seed).integers(0, 256, (20, 8, 8, 3), np.uint8)
        np.savez(tmp_path / name, x=x, y=np.arange(20) % 2)
    files = {name: {"kind": "npz", "path": f"{name}.npz"} for name in ("train", "test")}
    asked = config(data={"kind": "images", "poison": 0.2, **files}, requests=[{"kind": "restore_labels"}])
    original, refit, _ = Experiment.load(asked, tmp_path).run().results["methods"]
    assert refit["distance"] < 1e-6 < original["distance"]


def test_the_shipped_config_is_valid():
    assert (
        read_config(Path(__file__).parents[2] / "configs" / "banking77.toml").methods[0].build()
        == ju.pretrained.Refit()
    )
