import json
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.models.packing import balanced
from jaxunlearn.core.scratch import require_untuned
from jaxunlearn.lm import tuning
from jaxunlearn.lm.data.rows import as_dataset
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.lora.adding import merged
from jaxunlearn.training.feed import Feed
from tests.lm.peers import written

RNG = np.random.default_rng(0)
SGD = optax.sgd(0.5)


def replies(*runs):
    """With these lengths of prompt, reply, prompt and so on. PyTorch would not train the padding id, 0."""
    return Text(RNG.integers(1, 250, sum(runs)), np.repeat(np.arange(len(runs)) % 2 == 1, runs))


TEXTS = [replies(3, 4, 2, 5), replies(1, 19), replies(6, 3), replies(2, 8, 1, 1), replies(4, 7), replies(2, 9)]


def adapters(base, **settings):
    return ju.Recipe(
        lambda key: ju.lm.with_lora(base, rank=2, key=key), SGD, **{"epochs": 2, "batch_size": 2} | settings
    )


@pytest.fixture(scope="module")
def tuned(shallow):
    return ju.train(adapters(shallow), as_dataset(TEXTS))


@pytest.mark.parametrize("lora", [False, True])
def test_steps_equal_those_of_pytorch(peer, shallow_folder, tmp_path, monkeypatch, lora):
    torch, transformers, peft = map(peer, ("torch", "transformers", "peft"))
    monkeypatch.setattr(tuning, "_CPU_TOKENS", 32)  # several micro-batches, with several texts in each
    monkeypatch.setattr(tuning, "_MOST_KEPT", 0 if lora else 2**26)
    other = written(transformers, "gemma2", tmp_path / "base", shallow_folder)  # it has a window and capped logits
    base = ju.lm.load(tmp_path / "base")
    start = ju.lm.with_lora(base, rank=2, key=jax.random.key(1)) if lora else base
    ours = ju.train(ju.Recipe(lambda key: start, SGD, epochs=3, batch_size=8), as_dataset(TEXTS))

    if lora:
        ju.lm.save(start, tmp_path / "adapter")
        other = peft.PeftModel.from_pretrained(other, tmp_path / "adapter", is_trainable=True).eval()
    tokens, labels = np.zeros((len(TEXTS), 20), int), np.full((len(TEXTS), 20), -100)
    for at, text in enumerate(TEXTS):
        tokens[at, : len(text.tokens)], labels[at, text.places] = text.tokens, text.tokens[text.mask]
    optimizer = torch.optim.SGD([each for each in other.parameters() if each.requires_grad], 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        other(torch.tensor(tokens), labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
    expected = other(torch.tensor(tokens)).logits.detach().numpy()
    assert np.abs(expected - base.logits(tokens)).max() > 0.1
    assert_allclose(ours.logits(tokens), expected, atol=1e-4)


def test_a_retrain_has_the_bits_of_a_run_that_never_had_the_longest_row(shallow, tuned):
    recipe, data = adapters(shallow), as_dataset([*TEXTS, replies(5, 150)])
    model = ju.train(recipe, data)
    result = ju.unlearn(model, data, ju.Request.rows([6]), ju.Retrain(recipe))
    assert (result.status, result.guarantee.kind, result.guarantee.rests_on) == ("ok", "exact", "trainer")
    assert hash_weights(result.model.params) == hash_weights(tuned.params) != hash_weights(model.params)
    assert all(map(np.shares_memory, *(jax.tree.leaves(each) for each in (result.model.state, shallow.params))))
    assert ju.unlearn(result.model, result.data, ju.Request.rows([5]), ju.Retrain(recipe)).status == "ok"


def test_a_retrain_needs_all_the_rows_even_after_saving(shallow, tuned, tmp_path):
    ju.lm.save(tuned, tmp_path)
    model, data, method = ju.lm.load(tmp_path), as_dataset(TEXTS), ju.Retrain(adapters(shallow))
    with pytest.raises(ju.UnsupportedError, match="all the training rows"):
        ju.unlearn(model, data[:4], ju.Request.rows([0]), method)
    assert ju.unlearn(model, data, ju.Request.rows([5]), method).guarantee.kind == "exact"


def test_a_base_that_was_tuned_on_the_rows_is_refused(shallow, tuned, tmp_path):
    def forget(base, row):
        data = as_dataset([replies(3, 9), *TEXTS[1:]])
        return ju.unlearn(tuned.trained_on(data), data, ju.Request.rows([row]), ju.Retrain(adapters(base)))

    base = merged(tuned)
    later = merged(ju.train(adapters(base), as_dataset([replies(4, 8) for _ in range(6)])))
    ju.lm.save(later, tmp_path)
    for each in (base, later, ju.lm.load(tmp_path)):
        with pytest.raises(ju.InputError, match="fine-tuned on"):
            forget(each, 1)
    assert forget(later, 0).guarantee.kind == "exact"


class Pretence:
    """An approximate method that needs no compiling."""

    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        return ju.Outcome(model)


def test_no_saved_digest_holds_a_forgotten_row(shallow, tuned, tmp_path):
    def saved(model, rows, row, method):
        result = ju.unlearn(model, as_dataset(rows), ju.Request.rows([row]), method)
        ju.lm.save(result.model, folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        assert ju.lm.load(folder).history.tunings
        return [each for each in json.loads((folder / "jaxunlearn.json").read_text())["tuned_on"] if each]

    twice = ju.train(ju.Recipe(lambda key: tuned, SGD, epochs=2, batch_size=2), as_dataset(TEXTS))
    remaining = [as_dataset(TEXTS[:5]).fingerprint.to_json()]
    assert saved(twice, TEXTS, 5, ju.Retrain(adapters(shallow))) == remaining
    assert saved(twice, TEXTS, 5, Pretence()) == remaining
    assert saved(tuned, [replies(2, 5), TEXTS[0]], 0, Pretence()) == []  # a text that the base knew


def test_a_base_is_known_by_the_rows_that_its_weights_have_seen(shallow, tuned):
    data, other = as_dataset(TEXTS), as_dataset(TEXTS[:5])
    hiding = ju.unlearn(tuned, data, ju.Request.rows([5]), Pretence()).model
    further = ju.train(ju.Recipe(lambda key: hiding, SGD, epochs=2, batch_size=2), other)
    for base in (hiding, further):
        with pytest.raises(ju.InputError, match="cannot be told from these"):
            require_untuned(base, data[5:])
    require_untuned(ju.unlearn(further, other, ju.Request.rows([4]), ju.Retrain(adapters(shallow))).model, data[4:])


def test_a_row_of_no_weight_and_the_padding_count_for_nothing(shallow):
    whole = as_dataset(TEXTS[:3])
    data = ju.Dataset(whole.read(), weights=[1, 0, 2])
    batch = Feed.of(shallow, data, 8, (0,)).read(range(1)).x
    values, counts = np.unique(-batch.weights[batch.weights != 0], return_counts=True)
    assert counts.tolist() == [TEXTS[0].targets, TEXTS[2].targets]
    assert values[1] == 2 * values[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"augment": lambda key, x: x}, "no augment"), ({"loss": lambda outputs, y: 0}, "cross-entropy")],
)
def test_what_would_be_ignored_is_refused(shallow, change, message):
    model = shallow.replace(loss=change["loss"]) if "loss" in change else shallow
    recipe = ju.Recipe(lambda key: model, SGD, epochs=1, batch_size=2, augment=change.get("augment"))
    with pytest.raises(ju.UnlearningError, match=message):
        ju.train(recipe, as_dataset(TEXTS))


@given(st.lists(st.integers(1, 200), min_size=1, max_size=60), st.integers(1, 20))
def test_balancing_keeps_each_row_and_never_fills_a_batch_further(sizes, batch):
    sizes, steps = np.array(sizes), -(-len(sizes) // batch)
    order, edges = np.arange(len(sizes)), np.arange(steps + 1) * len(sizes) // steps
    after = balanced(order, edges, sizes)
    assert sorted(after) == order.tolist()
    assert np.add.reduceat(sizes[after], edges[:-1]).max() <= np.add.reduceat(sizes, edges[:-1]).max()


def test_little_of_an_epoch_is_padding(shallow):
    data = as_dataset([replies(4, length) for length in np.random.default_rng(1).integers(8, 28, 200)])
    feed = Feed.of(shallow, data, 12, (0,))
    batch = feed.read(range(feed.steps_per_epoch)).x
    assert feed.packer.sizes.sum() > 0.85 * batch.count.sum() * batch.tokens.shape[-1]


def test_a_run_resumes_from_its_checkpoint(shallow, tuned, tmp_path):
    for _ in range(2):
        model = ju.train(adapters(shallow), as_dataset(TEXTS), checkpoints=tmp_path)
        assert hash_weights(model.params) == hash_weights(tuned.params)


ON_A_MESH = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import jaxunlearn as ju
from jaxunlearn.lm import tuning
from tests.lm.test_tuning import TEXTS, adapters, as_dataset
tuning._CPU_TOKENS, mesh = 32, jax.make_mesh((2,), ("devices",))
def logits(weights, rows):
    recipe = adapters(ju.lm.load(sys.argv[1], mesh=weights), batch_size=6)
    return ju.train(recipe, as_dataset(TEXTS), mesh=rows).logits(TEXTS[0].tokens)
alone = logits(None, None)
for found in (logits(None, mesh), logits(mesh, None)):
    np.testing.assert_allclose(found, alone, atol=1e-4)
"""


def test_rows_or_weights_may_be_split_over_devices(shallow_folder):
    subprocess.run([sys.executable, "-c", ON_A_MESH, shallow_folder], check=True)
