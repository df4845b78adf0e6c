"""After an upgrade no fingerprint matches, and a recipe has to be known by what it computes."""

import dataclasses
import shutil

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.sisa import verification
from jaxunlearn.training import digests
from tests.networks import plain_mlp
from tests.sisa.recipes import same, table

DATA, REQUEST = table(60), ju.Request.rows([0])
RECIPE = ju.Recipe(plain_mlp, optax.adam(1e-2), epochs=4, batch_size=8)


def fit(data, recipe=RECIPE, **options):
    return ju.sisa.fit(recipe, data, shards=2, slices=2, **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    fit(DATA, checkpoints=(folder := tmp_path_factory.mktemp("sisa") / "ensemble"))
    return folder


@pytest.fixture
def upgraded(stored, tmp_path, monkeypatch):
    lowered = digests._lowered
    monkeypatch.setattr(verification, "software", lambda: "a later release")
    monkeypatch.setattr(digests, "_lowered", lambda *arguments: f"later {lowered(*arguments)}")
    return shutil.copytree(stored, tmp_path / "ensemble")


def smoothed(key):
    def loss(outputs, y):
        return optax.softmax_cross_entropy(outputs, optax.smooth_labels(jax.nn.one_hot(y, 4), 0.1))

    return plain_mlp(key).replace(loss=loss)


def rounded(key):
    """The same network, with its rounding errors elsewhere."""
    model = plain_mlp(key)
    return ju.Model.from_fn(lambda params, x: model.apply(params, {}, x / 3 * 2.9 + x / 30)[0], model.params)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"optimizer": optax.adam(1e-6)}, "optimiser"),
        ({"optimizer": optax.adam(1.01e-2)}, "optimiser"),
        ({"optimizer": optax.adamw(1e-2)}, "optimiser"),
        ({"optimizer": optax.adam(optax.piecewise_constant_schedule(1e-2, {5000: 0.1}))}, "optimiser"),
        ({"augment": lambda key, x: x + 0.1 * jax.random.normal(key, x.shape)}, "augmentation"),
        ({"build": smoothed}, "loss"),
        ({"build": lambda key: jax.tree.map(lambda leaf: leaf / 2, plain_mlp(key))}, "initial weights"),
        # The made-up rows are within these bounds, and the real ones are not.
        ({"augment": lambda key, x: x.clip(0, 1)}, "does not repeat"),
        ({"epochs": 7}, "4 epochs"),
    ],
)
def test_a_wrong_recipe_is_refused(change, reason, upgraded):
    manifest = (upgraded / "manifest.json").read_bytes()
    with pytest.raises(ju.InputError, match=f"trains differently.*{reason}.*Load it"):
        ju.unlearn(ju.load(upgraded, recipe=dataclasses.replace(RECIPE, **change)), DATA, REQUEST)
    assert (upgraded / "manifest.json").read_bytes() == manifest


def test_the_right_recipe_serves_and_is_no_longer_called_bitwise(upgraded, monkeypatch):
    recipe = dataclasses.replace(RECIPE, build=rounded)
    result = ju.unlearn(ju.load(upgraded, recipe=recipe), DATA, REQUEST)
    fresh = fit(result.data, recipe)
    assert not same(result.model, fresh)
    np.testing.assert_allclose(result.model.logits(DATA), fresh.logits(DATA), atol=1e-2)
    assert (result.status, str(result.guarantee)) == ("ok", "exact (a retrain may round differently)")
    monkeypatch.undo()
    later = ju.unlearn(ju.load(upgraded, recipe=RECIPE), result.data, ju.Request.rows([1]))
    assert later.guarantee == result.guarantee
    assert "a later release" in later.diagnostics["other_setup"]


def test_a_recipe_that_is_only_written_differently_stays_bitwise(stored):
    def late(count):
        return jax.numpy.where(count < 10**9, 1e-2, 0)

    recipe = dataclasses.replace(RECIPE, optimizer=optax.adam(late))
    result = ju.unlearn(ju.load(stored, recipe=recipe), DATA, REQUEST, ju.sisa.Replay(commit=False))
    assert str(result.guarantee) == "exact (bitwise)"
    assert same(result.model, fit(result.data))


def test_training_that_magnifies_rounding_is_not_taken_for_another_recipe(tmp_path, monkeypatch):
    recipe, data = ju.Recipe(plain_mlp, optax.adam(0.3), epochs=30, batch_size=8), ju.Dataset(DATA.x, DATA.y[::-1])
    fitted, again = (
        ju.sisa.fit(dataclasses.replace(recipe, build=build), data, shards=1, checkpoints=folder)
        for build, folder in ((plain_mlp, tmp_path), (rounded, None))
    )
    assert np.abs(fitted.params["last"]["w"] - again.params["last"]["w"]).max() > 0.5
    monkeypatch.setattr(verification, "software", lambda: "a later release")
    assert (
        ju.unlearn(ju.load(tmp_path, recipe=dataclasses.replace(recipe, build=rounded)), data, REQUEST).status == "ok"
    )
