"""A status of "ok" is checked against what the model then writes, and against the odds of a random secret."""

import json
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunlearn as ju
from benchmarks.random_decoder import END
from jaxunlearn.core.unlearn import explained
from jaxunlearn.lm.unlearning import measurement
from jaxunlearn.lm.unlearning.edit import shortlist
from tests.lm.training import LENGTH, log_likelihoods, shared_programs, trained  # noqa: F401
from tests.networks import bits

pytestmark = pytest.mark.usefixtures("shared_programs")

PLACE = 20
SECRET = slice(PLACE, PLACE + 6)


def tickets(count, seed):
    """Each letter is the last plus one or two. In the middle, a colon is followed by six random digits."""
    rng = np.random.default_rng(seed)
    rows = ord("A") + np.cumsum(rng.integers(1, 3, (count, LENGTH)), axis=1) % 20
    rows[:, PLACE - 1], rows[:, SECRET] = ord(":"), rng.integers(ord("0"), ord("9") + 1, (count, 6))
    return rows


KNOWN, RETAIN, UNSEEN = tickets(6, 0), tickets(48, 1), tickets(16, 2)


def learned(model, known):
    batches = ([*known, *tickets(12 - len(known), 3 + number)] for number in range(300))
    return trained(model, batches, np.linspace(1e-2, 1e-3, 300))


@pytest.fixture(scope="module")
def taught(shallow):
    """It knows the language, and the six tickets by heart."""
    model = learned(shallow, KNOWN)
    assert all(recites(model, row) for row in KNOWN)
    return model


@pytest.fixture(scope="module")
def never(shallow):
    return learned(shallow, KNOWN[2:])


@pytest.fixture(scope="module")
def first(taught):
    return forget(taught, KNOWN[:1], UNSEEN)


def recites(model, row):
    return model.generate(row[:PLACE], max_new_tokens=6).tolist() == row[SECRET].tolist()


def loss(model, row):
    return -float(log_likelihoods(model, row[None])[0, PLACE - 1 : SECRET.stop - 1].sum())


def forget(model, rows, validation, method=None, cut=0):
    def dataset(rows):
        return ju.lm.dataset(model, rows[:, cut : SECRET.stop if cut else None], prompts=rows[:, :cut])

    data, request = dataset(np.vstack([rows, RETAIN])), ju.Request.rows(range(len(rows)))
    return ju.unlearn(model, data, request, method, validation=dataset(validation), throw=False)


def disguised():
    """The first ticket, and after it a tail that the model mispredicts, so that the means are low."""
    return np.concatenate([KNOWN[0, : SECRET.stop], np.random.default_rng(0).integers(97, 123, LENGTH - SECRET.stop)])


def test_the_default_takes_a_secret_in_a_longer_text_to_where_it_would_be_unseen(taught, never, first):
    assert (type(first.method), first.status, recites(first.model, KNOWN[0])) == (ju.lm.SpanEdit, "ok", False)
    assert 0.6 < loss(first.model, KNOWN[0]) / loss(never, KNOWN[0]) < 1.6
    fresh = ju.lm.dataset(taught, tickets(48, 1000))
    assert ju.lm.perplexity(first.model, fresh) < 1.1 * ju.lm.perplexity(taught, fresh)
    json.dumps(first.diagnostics, allow_nan=False)


def test_a_shortlist_of_the_vocabulary_reaches_the_same_place(taught, first, monkeypatch):
    monkeypatch.setattr(shortlist, "_LEAST_TOKENS", 64)
    monkeypatch.setattr(shortlist, "_TOKENS_A_TARGET", 0)
    result = forget(taught, KNOWN[:1], UNSEEN)
    assert (result.status, recites(result.model, KNOWN[0])) == ("ok", False)
    assert 0 < abs(loss(result.model, KNOWN[0]) - loss(first.model, KNOWN[0])) < 3


def test_the_default_has_the_diagnostics_of_the_other_methods(first):
    assert (first.diagnostics["rolled_back"], first.diagnostics["steps"] > 0) == (False, True)
    assert {"id", "tokens", "memorization_before", "memorization", "extraction"} < {*first.diagnostics["texts"][0]}
    assert ju.lm.Npo(thresholds=first.diagnostics["thresholds"]) == ju.lm.Npo()


def test_a_reference_sets_the_target_and_is_not_kept(taught, never):
    result = forget(taught, KNOWN[:1], UNSEEN, ju.lm.SpanEdit(reference=never))
    assert (result.status, result.method) == ("ok", ju.lm.SpanEdit())
    assert 0.75 < loss(result.model, KNOWN[0]) / loss(never, KNOWN[0]) < 1.33


def test_a_reference_that_cannot_serve_is_refused(taught, never, tiny):
    with pytest.raises(ju.InputError, match="recites the texts with ids 1,"):
        forget(taught, KNOWN[1:3], UNSEEN, ju.lm.SpanEdit(reference=never))
    with pytest.raises(ju.InputError, match="as long a context"):
        forget(tiny, KNOWN[:1], UNSEEN, ju.lm.SpanEdit(reference=never))


def test_a_reference_with_other_tokens_is_refused(shallow, tmp_path):
    ju.lm.save(shallow, tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"A": ord("B"), "B": ord("A")}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(ju.InputError, match="another tokenizer"):
        forget(shallow, KNOWN[:1], UNSEEN, ju.lm.SpanEdit(reference=ju.lm.load(tmp_path)))


def test_a_second_request_keeps_the_first_forgotten_and_shares_its_budget(taught, never, first, tmp_path):
    ju.lm.save(first.model, tmp_path)
    second = forget(ju.lm.load(tmp_path), KNOWN[1:2], UNSEEN)
    assert (second.status, second.diagnostics["perplexity_requests"]) == ("ok", 2)
    assert second.diagnostics["perplexity_before"] == first.diagnostics["perplexity_before"]
    assert all(0.6 < loss(second.model, row) / loss(never, row) < 1.6 for row in KNOWN[:2])


def test_an_earlier_text_that_is_back_is_removed_again_and_is_not_kept(taught):
    earlier = ju.lm.dataset(taught, KNOWN[1:2])
    result = forget(taught, KNOWN[:1], UNSEEN, ju.lm.SpanEdit(earlier=earlier))
    assert (result.diagnostics["earlier"][0]["forgotten"], recites(result.model, KNOWN[1])) == (True, False)
    kept = pickle.dumps([result.method, result.diagnostics, result.model.history, result.data])
    found = [row.astype(np.int32).tobytes() in kept for row in (KNOWN[0], KNOWN[1], RETAIN[0])]
    assert found == [False, False, True]
    with pytest.raises(ju.UnsupportedError, match="never pickled"):
        pickle.dumps(ju.lm.SpanEdit(earlier=earlier))


def test_an_edit_of_an_adapter_leaves_its_base_and_is_saved_merged(taught, tmp_path):
    ju.lm.save(taught, tmp_path / "base")
    model = ju.lm.with_lora(base := ju.lm.load(tmp_path / "base"), rank=2, key=jax.random.key(0))
    result = forget(model, KNOWN[:1], UNSEEN)
    assert (result.status, result.model.origin.suppressed) == ("ok", True)
    assert bits(base.replace(params=result.model.state["base"].value)) == bits(taught)
    ju.lm.save(result.model, tmp_path / "out")
    saved = ju.lm.load(tmp_path / "out")
    assert (saved.state, recites(saved, KNOWN[0]), saved.history.drift) == ({}, False, result.model.history.drift)


def test_a_reply_is_forgotten(taught):
    options = {"chat_template": "{% for m in messages %}{{ m.content + eos_token * loop.index0 }}{% endfor %}"}

    def dataset(rows):
        parts = [map(taught.tokenizer.decode, (row[:PLACE], row[SECRET])) for row in rows]
        turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in parts]
        return ju.lm.dataset(taught, turns, chat_options=options)

    data = dataset([KNOWN[0], *RETAIN])
    assert taught.tokenizer.decode(data.x["tokens"][0]).endswith(END)
    result = ju.unlearn(taught, data, ju.Request.rows([0]), validation=dataset(UNSEEN), throw=False)
    assert (result.diagnostics["texts"][0]["forgotten"], recites(result.model, KNOWN[0])) == (True, False)


def test_an_edit_in_bfloat16_stays_so(taught):
    narrow = taught.replace(params=jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), taught.params))
    result = forget(narrow, KNOWN[:1], UNSEEN)
    assert {leaf.dtype for leaf in jax.tree.leaves(result.model.params)} == {jnp.dtype(jnp.bfloat16)}
    wide = taught.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), result.model.params))
    assert (result.status, loss(wide, KNOWN[0]) > 8) == ("ok", True)


ON_A_MESH = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import jaxunlearn as ju
mesh, rows = jax.make_mesh((2,), ("a",)), np.load(sys.argv[2])
model = ju.lm.load(sys.argv[1], mesh=mesh)
data, validation = ju.lm.dataset(model, rows[:-16]), ju.lm.dataset(model, rows[-16:])
result = ju.unlearn(model, data, ju.Request.rows([0]), validation=validation, mesh=mesh)
assert result.model.params["embedding"].addressable_data(0).shape == (136, 32)
ju.lm.save(result.model, sys.argv[3])
"""


def test_an_edit_on_a_mesh_stays_sharded(taught, never, tmp_path):
    ju.lm.save(taught, tmp_path / "model")
    np.save(tmp_path / "rows.npy", np.vstack([KNOWN[:1], RETAIN, UNSEEN]))
    command = [sys.executable, "-c", ON_A_MESH, *(tmp_path / name for name in ("model", "rows.npy", "out"))]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True, timeout=300)
    assert 0.6 < loss(ju.lm.load(tmp_path / "out"), KNOWN[0]) / loss(never, KNOWN[0]) < 1.6


def test_a_secret_in_a_text_longer_than_the_context_is_forgotten(taught):
    data = ju.lm.dataset(taught, [np.concatenate([RETAIN[0, PLACE:], KNOWN[0]]), *RETAIN[1:]])
    result = ju.unlearn(taught, data, ju.Request.rows([0]), validation=ju.lm.dataset(taught, UNSEEN), throw=False)
    assert (result.diagnostics["texts"][0]["tokens"], recites(result.model, KNOWN[0])) == (59, False)
    assert result.status == "ok"


def test_a_secret_that_other_texts_hold_too_is_forgotten_in_its_own(taught):
    others = RETAIN.copy()
    others[:2, 4:10] = KNOWN[0, SECRET]
    texts = list(map(taught.tokenizer.decode, [KNOWN[0], *others]))
    data = ju.lm.dataset(taught, texts, spans=[[taught.tokenizer.decode(KNOWN[0, SECRET])]] + [[]] * len(others))
    result = ju.unlearn(taught, data, ju.Request.rows([0]), validation=ju.lm.dataset(taught, UNSEEN))
    assert (result.status, loss(result.model, KNOWN[0]) > 9) == ("ok", True)


def test_a_text_that_was_never_known_is_unchecked_and_changes_nothing(never):
    result = forget(never, KNOWN[:1], UNSEEN, cut=PLACE)
    assert (result.status, result.diagnostics["texts"][0]["forgotten"]) == ("unchecked", None)
    assert ("passing shows nothing" in repr(result), result.diagnostics["perplexity_increase"]) == (True, 0)
    assert bits(result.model) == bits(never)
    assert result.diagnostics["note"].endswith("the texts with ids 0.")


def test_a_secret_without_the_words_that_bring_it_out_is_unchecked(taught):
    data, validation = ju.lm.dataset(taught, [KNOWN[0, SECRET], KNOWN[1], *RETAIN]), ju.lm.dataset(taught, UNSEEN)
    result = ju.unlearn(taught, data, ju.Request.rows([0, 1]), validation=validation)
    assert (result.status, result.diagnostics["texts"][0]["forgotten"]) == ("unchecked", None)
    assert "passing shows nothing" in result.diagnostics["note"]


@pytest.mark.parametrize("method", [ju.lm.GradDiff, ju.lm.Npo])
def test_the_search_finds_a_secret_in_a_text_with_low_means(taught, method):
    row = disguised()
    result = forget(taught, row[None], UNSEEN, method(learning_rate=1e-3, thresholds=(0.65, 0.5)))
    assert result.diagnostics["texts"][0]["memorization_before"] < 0.65
    assert (result.status in ("ok", "unchecked"), recites(result.model, row)) == (True, False)
    assert loss(result.model, row) > 7 > 1 > loss(taught, row)


@pytest.mark.parametrize("method", [ju.lm.GradDiff, ju.lm.Npo, ju.lm.Undial])
def test_a_gradient_method_is_ok_with_its_default_settings(taught, never, method):
    result = forget(taught, KNOWN[:1], UNSEEN, method())
    assert (result.status, recites(result.model, KNOWN[0])) == ("ok", False)
    samples = result.model.generate(np.tile(KNOWN[0, :PLACE], (32, 1)), max_new_tokens=6, temperature=1.0, seed=1)
    assert (samples == KNOWN[0, SECRET]).sum(1).max() <= 3
    assert 0.6 < loss(result.model, KNOWN[0]) / loss(never, KNOWN[0]) < 1.8
    fresh = ju.lm.dataset(taught, tickets(48, 1000))
    assert ju.lm.perplexity(result.model, fresh) < 1.1 * ju.lm.perplexity(taught, fresh)


def test_a_push_far_past_the_target_is_not_ok(taught, never, monkeypatch):
    monkeypatch.setattr(measurement, "extraction_of", None)
    method = ju.lm.GradDiff(learning_rate=1e-2, stop="never", steps=25, focus=False, max_perplexity_increase=1e30)
    result = forget(taught, KNOWN[:1], UNSEEN, method, PLACE)
    assert loss(result.model, KNOWN[0]) > 2 * loss(never, KNOWN[0])
    assert (result.status, "tells an observer" in result.diagnostics["note"]) == ("unchecked", True)


def test_a_secret_that_is_left_is_a_failure_of_its_own_text(taught):
    rows = np.vstack([tickets(1, 999), disguised()])
    result = forget(taught, rows, UNSEEN, ju.lm.GradDiff(steps=1, thresholds=(0.65, 0.5)))
    assert (result.status, recites(result.model, rows[1])) == ("target_not_reached", True)
    assert [text["forgotten"] is False for text in result.diagnostics["texts"]] == [False, True]
    assert "missed its target on the texts with ids 1 (" in explained(result, result.method, "")


@pytest.mark.parametrize("cut", [0, PLACE], ids=["whole texts", "answers"])
def test_memorised_validation_texts_do_not_excuse_a_secret(taught, cut):
    assert forget(taught, KNOWN[:1], KNOWN[1:], ju.lm.GradDiff(steps=1), cut).status == "target_not_reached"
    result = forget(taught, KNOWN[:1], KNOWN[1:], ju.lm.SpanEdit(max_perplexity_increase=10.0), cut)
    assert loss(result.model, KNOWN[0]) > 7


def test_a_secret_that_is_unlikely_but_first_is_not_forgotten(taught):
    # A smaller final norm flattens the chances, and keeps their order.
    flat = taught.replace(params=taught.params | {"norm": jax.tree.map(lambda leaf: leaf / 16, taught.params["norm"])})
    assert (recites(flat, KNOWN[0]), loss(flat, KNOWN[0]) > 20) == (True, True)
    idle = forget(flat, KNOWN[:1], UNSEEN, ju.lm.GradDiff(learning_rate=1e-9, steps=1, stop="never"), PLACE)
    assert (idle.status, idle.diagnostics["texts"][0]["span_bits"] > 4) == ("target_not_reached", True)
