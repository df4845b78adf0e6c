"""Ensembles, federations and a user's own method, through a config."""

from pathlib import Path

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.experiment.config.file import Config, read_config
from jaxunlearn.experiment.run import Experiment
from tests.networks import images

ROOT = Path(__file__).parents[2]
DATA = {"kind": "images", "train": {"kind": "npz", "path": "train.npz"}, "test": {"kind": "npz", "path": "test.npz"}}
FEDERATION = {"kind": "federated", "name": "cnn", "settings": {"widths": [8]}, "clients": 4, "bias": 0.4, "rounds": 10}

pytestmark = pytest.mark.usefixtures("quick_reports")


def config(model, request, *methods):
    audit = {"references": 0, "internals": False}
    return Config(repeats=0, data=DATA, model=model, requests=[request], methods=list(methods), audit=audit)


def run(config, folder):
    for seed, name in enumerate(("train", "test")):
        x, y = images(400, seed, noise=0.3)
        np.savez(folder / f"{name}.npz", x=np.clip(128 + 50 * x, 0, 255).astype(np.uint8), y=y)
    return {row["label"]: row for row in Experiment.load(config, folder).run().results["methods"]}


def test_a_method_from_outside_runs_through_a_config_and_the_audit(tmp_path):
    assert len((ROOT / "examples" / "own_method.py").read_text().splitlines()) < 40
    example = read_config(ROOT / "examples" / "own_method.toml")
    alone = {"methods": example.methods[:1], "audit": example.audit.model_copy(update={"references": 0})}
    comparison = Experiment.load(example.model_copy(update=alone), tmp_path).run()
    original, own, *_ = comparison.results["methods"]
    assert (own["method"], own["settings"]["factor"], own["status"]) == ("ShrinkAndRetrain", 0.2, "unchecked")
    assert own["forgotten_class_accuracy"] < 0.05 < 0.9 < original["forgotten_class_accuracy"]
    assert own["audit"]["attacks"]["loss"]["unlearned"] != original["audit"]["attacks"]["loss"]["unlearned"]


@pytest.mark.parametrize(("head", "tolerance"), [({}, 0.0), ({"head": "joint"}, 1e-6)])
def test_an_ensemble_replays_to_its_retrain(head, tolerance, tmp_path):
    model = {"kind": "sisa", "name": "mlp", "settings": {"sizes": [36, 4]}, "epochs": 2, "shards": 2} | head
    rows = run(config(model, {"kind": "rows", "count": 20}, {"name": "sisa.Replay"}), tmp_path)
    assert rows["sisa.Replay"]["guarantee"] == {"kind": "exact", "tolerance": tolerance}
    assert rows["sisa.Replay"]["attack"] == rows["retrain"]["attack"] != rows["no update"]["attack"]


def test_a_federation_removes_a_class(tmp_path):
    rows = run(
        config(FEDERATION | {"batch_size": 16}, {"kind": "classes", "labels": [1]}, {"name": "default"}), tmp_path
    )
    assert rows["default"]["method"] == "federated.Restart"
    assert rows["default"]["forgotten_class_accuracy"] < 0.02 < 0.5 < rows["no update"]["forgotten_class_accuracy"]


def test_a_config_pools_rows_only_when_it_says_so():
    request = {"kind": "classes", "labels": [1]}
    with pytest.raises(ValueError, match='pooled = "all"'):
        config(FEDERATION, request, {"name": "deep.Finetune"})
    built = config(FEDERATION, request, {"name": "deep.Finetune", "pooled": 2}).methods[0].build()
    assert built == ju.federated.Pooled(ju.deep.Finetune(), clients=2)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("federated_cifar*.toml")), ids=lambda path: path.stem)
def test_the_federated_configs_have_every_control(path):
    methods = [entry.build() for entry in read_config(path).methods]
    assert {None, ju.federated.ClassPruning(reset_output=False)} < set(methods)
    assert len(set(methods)) == 6
