"""No family sizes its work by a number that the data does not bear out."""

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.attacks.probe import features
from jaxunlearn.core import limits

HUGE, KEY = 10**12, jax.random.key(0)
DATA = ju.Dataset(np.eye(8, 4, dtype=np.float32), np.arange(8) % 2, clients=np.arange(8) // 4)
REQUEST = ju.Request.rows([0])


def network(key=KEY):
    return ju.nets.mlp([4, 3, 2], key=key)


def recipe(epochs=1, batch_size=4):
    return ju.Recipe(network, optax.sgd(0.1), epochs=epochs, batch_size=batch_size)


REFUSED = {
    "units": lambda: ju.nets.mlp([4, 10**11, 2], key=KEY),
    "weights": lambda: ju.nets.mlp([10**7, 10**7], key=KEY),
    "layers": lambda: ju.nets.mlp(range(1, HUGE), key=KEY),
    "classes": lambda: ju.nets.cnn(10**9, key=KEY),
    "width": lambda: ju.nets.resnet18(10, width=2**24, key=KEY),
    "embedding": lambda: ju.nets.lstm(10**7, embedding=10**7, key=KEY),
    "epochs": lambda: recipe(epochs=HUGE),
    "padding": lambda: ju.training.CropAndFlip(10**7)(KEY, np.zeros((2, 8, 8, 1))),
    "deep epochs": lambda: ju.deep.Finetune(epochs=HUGE),
    "deep steps": lambda: ju.deep.SecondOrder(steps=HUGE),
    "stages": lambda: ju.sisa.fit(recipe(), DATA, shards=10_000, slices=1000),
    "sisa batch": lambda: ju.sisa.fit(recipe(batch_size=HUGE), DATA, shards=2),
    "rounds": lambda: ju.federated.train(recipe(), DATA, rounds=HUGE),
    "repair rounds": lambda: ju.federated.ClassPruning(rounds=HUGE),
    "federated batch": lambda: ju.federated.train(recipe(batch_size=HUGE), DATA, rounds=1),
    "client batch": lambda: ju.federated.client_update(network(), DATA[:4], recipe(batch_size=HUGE)),
    "references": lambda: ju.audit.references(recipe(), DATA, REQUEST, count=HUGE),
    "shadows": lambda: ju.audit.shadows(recipe(), DATA, REQUEST, holdout=DATA, count=HUGE),
    "inversion": lambda: ju.audit.invert(network(), DATA, 0, steps=HUGE),
    "relearning": lambda: ju.audit.relearn_time(network(), DATA, DATA, 1.0, max_steps=HUGE),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_size_past_its_limit_is_refused(name):
    with pytest.raises(ju.InputError, match="the limit of"):
        REFUSED[name]()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ju.nets.mlp([10**4, 10**4], key=KEY),
        lambda: ju.sisa.fit(recipe(), DATA, shards=10_000),
        lambda: ju.federated.partition(ju.Dataset(np.ones((999, 1)), np.arange(999)), clients=999, dirichlet=1.0),
    ],
    ids=["network", "ensemble", "partition"],
)
def test_what_would_not_fit_in_memory_is_refused(call, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 10**6)
    with pytest.raises(ju.InputError, match="which is the memory here"):
        call()


@pytest.mark.parametrize("call", [ju.audit.per_sample_loss, features])
def test_a_chunk_is_no_larger_than_the_data_needs(call):
    np.testing.assert_array_equal(call(network(), DATA, chunk_size=HUGE), call(network(), DATA))


def test_a_batch_is_no_larger_than_the_data_needs():
    huge, whole = (ju.train(recipe(batch_size=size), DATA).params for size in (HUGE, 8))
    jax.tree.map(np.testing.assert_array_equal, huge, whole)


@pytest.mark.parametrize("train", [ju.train, lambda *given, **options: ju.sisa.fit(*given, shards=2, **options)])
def test_checkpoints_never_replace_a_saved_dataset(train, tmp_path):
    ju.save(DATA, tmp_path)
    (tmp_path / "manifest.json").write_text((tmp_path / "manifest.json").read_text()[:-40])
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ju.StorageError, match="holds a saved 'dataset'"):
        train(recipe(), DATA, checkpoints=tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
