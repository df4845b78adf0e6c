"""A classifier takes raw rows wherever a network goes, and refuses what it cannot serve."""

import json
import pickle
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxunlearn as ju
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.training.recipe import Run
from tests.pretrained.tiny_text import edit
from tests.pretrained.tuned.rows import CLASSES, shaken, texts
from tests.sisa.test_devices import finish, started

DATA, UNSEEN, ADAM = texts(), texts(24, seed=1), optax.adam(0.02)


def recipe_of(folder, **options):
    options = {"classes": CLASSES, "lora_rank": 2} | options
    return ju.Recipe(lambda key: ju.pretrained.classifier(folder, key=key, **options), ADAM, epochs=12, batch_size=8)


def base_of(model):
    return jax.tree.leaves(model.state)


def shares_base(first, second):
    return all(a is b for a, b in zip(base_of(first), base_of(second), strict=True))


@pytest.fixture(scope="module")
def trained(text_folder):
    return ju.train(recipe_of(text_folder), DATA)


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    """The folder of a fine-tuned checkpoint."""
    ju.pretrained.save(trained, folder := tmp_path_factory.mktemp("tuned"), merge=True)
    return folder


def test_it_learns_from_texts_and_names_its_answers(trained):
    assert (trained.predict(UNSEEN) == UNSEEN.y).mean() > 0.9
    # More rows than are evaluated at once, which are then sorted by length.
    alone = np.concatenate([trained.logits([text]) for text in DATA.x])
    np.testing.assert_allclose(trained.logits(DATA), alone, atol=1e-5)
    numbered = ju.Dataset(DATA.x, list(map(CLASSES.index, DATA.y)))
    np.testing.assert_array_equal(*(ju.audit.per_sample_loss(trained, each) for each in (DATA, numbered)))


def test_the_base_is_neither_copied_nor_carried(trained, text_folder):
    run = Run.of(recipe_of(text_folder), DATA, 1)
    assert shares_base(run.model, trained)
    own = sum(leaf.size for leaf in jax.tree.leaves(trained.params))
    assert own == 2 * (4 * (16 + 16) + 2 * (16 + 24)) + (16 * 16 + 16) + (16 * 3 + 3)
    assert sum(leaf.size for leaf in jax.tree.leaves(run.descent.start(run.model)) if leaf.ndim) == 3 * own
    assert {run.feed.read(range(at, at + 1)).x["input_ids"].shape[2] for at in range(12)} == {16, 24}


def test_rows_go_by_tuning_the_adapters_again_on_the_same_base(trained):
    result = ju.unlearn(trained, DATA, ju.Request.rows(DATA.ids[:2]), validation=UNSEEN)
    assert type(result.method) is ju.deep.Restart
    assert hash_weights(base_of(result.model)) == hash_weights(base_of(trained))
    assert (result.model.predict(UNSEEN) == UNSEEN.y).mean() > 0.9


def test_a_fine_tuned_checkpoint_forgets_a_named_class(tuned, tmp_path):
    model, request = ju.pretrained.classifier(tuned), ju.Request.classes(["good"])
    result = ju.unlearn(model, DATA, request, validation=UNSEEN)
    assert result.diagnostics["new_output_weights"], result
    assert result.data.x.tolist() == DATA.x[DATA.y != "good"].tolist()
    predicted, kept = result.model.predict(UNSEEN), UNSEEN.y != "good"
    assert "good" not in predicted
    assert (predicted == UNSEEN.y)[kept].mean() > 0.9
    report = ju.audit.evaluate(model, result, DATA, request, holdout=texts(24, seed=2), internals=False)
    assert report.verdict == "inconclusive"  # there are no references
    ju.pretrained.save(result.model, tmp_path)
    assert ju.pretrained.classifier(tmp_path).guarantee == result.guarantee
    with pytest.raises(ju.StorageError, match="never overwritten"):
        ju.pretrained.save(model, tmp_path)


def test_words_that_only_forgotten_rows_have_keep_their_pretrained_meaning(tuned):
    model, data = ju.pretrained.classifier(tuned), ju.Dataset([*DATA.x, "bad 中"], [*DATA.y, "bad"])
    method = ju.deep.Finetune(epochs=1, optimizer=optax.sgd(0.0), batch_size=8)
    assert hash_weights(ju.unlearn(model, data, ju.Request.rows([48]), method, throw=False).model) == hash_weights(
        model
    )


def test_influence_finds_a_wrong_label(tuned):
    model, data = ju.pretrained.classifier(tuned, lora_rank=2), ju.Dataset(DATA.x[:16], ["good", *DATA.y[1:16]])
    assert ju.influence(model, data, UNSEEN[:16]).scores.argmax() == 0


def test_an_adapter_that_only_hides_rows_is_saved_merged(tuned, tmp_path):
    model = ju.pretrained.classifier(tuned, lora_rank=2)
    method = ju.deep.GradientAscent(epochs=1, learning_rate=0.5)
    result = ju.unlearn(model, DATA, ju.Request.rows([1001, 1002]), method, throw=False)
    with pytest.raises(ju.UnsupportedError, match="may only hide"):
        ju.pretrained.save(result.model, tmp_path / "alone", merge=False)
    ju.pretrained.save(result.model, tmp_path / "merged")
    assert [path.name for path in tmp_path.iterdir()] == ["merged"]
    assert not list((tmp_path / "merged").glob("adapter*"))
    merged = ju.pretrained.classifier(tmp_path / "merged").logits(DATA)
    np.testing.assert_allclose(merged, result.model.logits(DATA), atol=1e-4)
    assert np.abs(merged - model.logits(DATA)).max() > 0.01

    base = max(jax.tree.leaves(model.state["base"].value["encoder"]["blocks"]), key=np.size).tobytes()
    assert base in pickle.dumps(model)
    ju.save(result.model, tmp_path / "checkpoint")
    for kept in (ju.load(tmp_path / "checkpoint", like=model), pickle.loads(pickle.dumps(result.model))):
        assert base not in pickle.dumps(kept)
        assert (kept.adapter, kept.guarantee) == (None, result.guarantee)
        np.testing.assert_allclose(kept.logits(DATA), merged, atol=1e-5)


def test_a_retrain_cannot_hide_the_old_weights_in_a_frozen_base(tuned, trained, text_folder):
    request = ju.Request.rows([1001])
    with pytest.raises(ju.InputError, match="starts from the weights"):
        ju.unlearn(ju.pretrained.classifier(tuned), DATA, request, ju.Retrain(recipe_of(tuned)))
    assert ju.unlearn(trained, DATA, request, ju.Retrain(recipe_of(text_folder))).guarantee.rests_on == "trainer"


@pytest.mark.parametrize("rank", [None, 2])
def test_it_is_saved_and_pickled_whole(rank, tuned, tmp_path):
    model = shaken(ju.pretrained.classifier(shutil.copytree(tuned, tmp_path / "gone"), lora_rank=rank))
    ju.save(model, tmp_path / "saved")
    shutil.rmtree(tmp_path / "gone")
    for copy in (
        ju.load(tmp_path / "saved"),
        ju.load(tmp_path / "saved", like=model),
        pickle.loads(pickle.dumps(model)),
    ):
        np.testing.assert_array_equal(copy.logits(UNSEEN), model.logits(UNSEEN))
        assert copy.classes.tolist() == CLASSES


def test_an_adapter_refuses_another_base(text_folder, tmp_path):
    base = shutil.copytree(text_folder, tmp_path / "base")
    ju.pretrained.save(ju.pretrained.classifier(base, classes=2, lora_rank=2), tmp_path / "adapter")
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"embeddings.LayerNorm.bias": np.ones(16, np.float32)}, base / "model.safetensors")
    with pytest.raises(ju.StorageError, match="other weights"):
        ju.pretrained.classifier(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"architectures": ["BertForTokenClassification"]}, {}, "no head"),
        ({"problem_type": "multi_label_classification"}, {}, "problem_type"),
        ({"id2label": {"0": "a", "1": "b"}}, {}, "classifier.bias"),
        ({"id2label": {"0": "a", "1": "b", "7": "c"}}, {}, "does not name"),
        *(({}, {"classes": each}, "classes") for each in (1, "ab", {"a", "b"}, ["a", "a"], [1, 2], 2.5)),
        ({}, {"lora_rank": 0}, "lora_rank"),
        ({}, {"key": 0}, "key"),
        ({}, {"max_tokens": 99}, "max_tokens"),
    ],
)
def test_bad_settings_are_refused(tuned, tmp_path, config, options, message):
    edit((folder := shutil.copytree(tuned, tmp_path / "copy")) / "config.json", **config)
    with pytest.raises(ju.UnlearningError, match=message):
        ju.pretrained.classifier(folder, **options)


def test_bad_rows_are_refused(trained, text_folder):
    with pytest.raises(ju.InputError, match="no class named 'Good'"):
        ju.train(recipe_of(text_folder), ju.Dataset(["a", "b"], ["bad", "Good"]))
    with pytest.raises(ju.InputError, match=r"id 7 .* takes texts"):
        trained.predict(ju.Dataset(np.zeros((1, 4)), ids=[7]))


def test_numbers_are_refused_as_labels_where_they_could_be_names(text_folder):
    model = ju.pretrained.classifier(text_folder, classes=["1", "2", "3"])
    assert model.targets(ju.Dataset(["a", "b"], ["1", "2"])).tolist() == [0, 1]
    with pytest.raises(ju.InputError, match="name or its column"):
        model.targets(ju.Dataset(["a", "b"], [1, 2]))


def test_shards_of_adapters_take_a_joint_head(text_folder):
    recipe, options = recipe_of(text_folder), {"shards": 2, "head": "joint"}
    result = ju.unlearn(ju.sisa.fit(recipe, DATA, **options), DATA, ju.Request.rows(DATA.ids[:1]))
    assert hash_weights(result.model) == hash_weights(ju.sisa.fit(recipe, result.data, **options))
    assert (result.model.predict(UNSEEN) == UNSEEN.y).mean() > 0.8


def test_shards_share_one_base_and_equal_a_fresh_fit(text_folder, tmp_path):
    recipe, options = recipe_of(text_folder), {"shards": 3, "slices": 2}
    ensemble = ju.sisa.fit(recipe, DATA, checkpoints=tmp_path, **options)
    assert (ensemble.predict(UNSEEN) == UNSEEN.y).mean() > 0.8
    # The long texts go, so a shape that had come from them, or from another shard, would now differ.
    shards = ensemble.placement(DATA)[0]
    request = ju.Request.rows(DATA.ids[(shards == shards[0]) & (np.arange(48) % 8 == 0)])
    result = ju.unlearn(ju.load(tmp_path, recipe=recipe), DATA, request)
    assert (result.guarantee.kind, result.guarantee.rests_on) == ("exact", "trainer")
    assert result.diagnostics["shards"] == [shards[0]]
    left = result.data
    fresh = ju.sisa.fit(recipe, ju.Dataset(left.x[::-1], left.y[::-1], ids=left.ids[::-1]), **options)
    assert hash_weights(result.model) == hash_weights(fresh) != hash_weights(ensemble)
    assert [ensemble.verify(each, request.resolve(DATA), None).holds for each in (result.model, ensemble)] == [
        True,
        False,
    ]

    kept = [*fresh.lineage.checkpoints.memory.values(), *map(result.model.member, range(3))]
    assert all(shares_base(each, fresh.member(0)) for each in kept)
    for manifest in tmp_path.rglob("manifest.json"):
        assert not [name for name in json.loads(manifest.read_text())["settings"]["leaves"] if "embedding" in name]
    with pytest.raises(ju.StorageError, match="list of classes"):
        ju.load(tmp_path, recipe=recipe_of(text_folder, classes=sorted(CLASSES)))


def test_shards_on_two_devices_are_not_padded_to_one_length(text_folder):
    finish(started(2, "-m", "tests.pretrained.tuned.two_devices", str(text_folder)))
