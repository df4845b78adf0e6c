"""The papers' fixed schedule, and what the methods choose for themselves."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxunlearn as ju
from benchmarks.random_decoder import END
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning import measurement, outputs, retain, trainer
from jaxunlearn.lm.unlearning.micro_batches import MicroBatches, Shape, Weighted, pieces_of
from jaxunlearn.lm.unlearning.refusals import refusing
from tests.lm.training import log_likelihoods, shared_programs  # noqa: F401

ROWS = np.random.default_rng(0).integers(1, 200, (12, 16))
REQUEST = ju.Request.rows(range(5))
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"

pytestmark = pytest.mark.usefixtures("shared_programs")


def run(model, method, **options):
    return ju.unlearn(model, ju.lm.dataset(model, ROWS[:9]), REQUEST, method, **options)


def adapted(model, **options):
    return ju.lm.with_lora(model, rank=2, key=jax.random.key(0), **options)


def test_epochs_are_adamw_on_shuffled_batches_with_paired_retain_rows(shallow, monkeypatch):
    seen, cut = [], trainer.pieces_of
    numbers = {row.astype(np.int32).tobytes(): at for at, row in enumerate(ROWS)}
    monkeypatch.setattr(trainer, "pieces_of", lambda term, size: seen.append(term) or cut(term, size))
    monkeypatch.setattr(measurement.Measurement, "__init__", None)
    method = ju.lm.GradDiff.published(epochs=3, batch_size=3, learning_rate=1e-3, weight_decay=2.0, retain_weight=4)
    result = run(shallow, method)
    assert (result.status, result.diagnostics["steps"]) == ("unchecked", 6)
    assert "does not measure" in result.diagnostics["note"]

    rows = [[numbers[each.text.tokens.tobytes()] for each in term] for term in seen]
    epochs = [rows[at] + rows[at + 2] for at in (0, 4, 8)]
    assert list(map(len, rows)) == [3, 3, 2, 2] * 3
    assert list(map(sorted, epochs)) == [list(range(5))] * 3
    assert len(set(map(tuple, epochs))) > 1
    assert {row for term in rows[1::2] for row in term} == {5, 6, 7, 8}

    slope = jax.jit(jax.grad(lambda model, factors: factors @ log_likelihoods(model, ROWS).mean(1)))
    weights, unflatten = ravel_pytree(shallow.params)
    decays = ravel_pytree(jax.tree.map(lambda leaf: np.full(leaf.shape, 2.0 * (leaf.ndim > 1)), shallow.params))[0]
    start, weights, decays, mean, square = np.array(weights), np.array(weights), np.array(decays), 0, 0
    for step, scale in enumerate([1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4], 1):
        pushed, held = (np.bincount(own, minlength=12) / len(own) for own in rows[2 * step - 2 : 2 * step])
        gradient = np.array(ravel_pytree(slope(shallow.replace(params=unflatten(weights)), pushed - 4 * held))[0])
        gradient /= max(np.linalg.norm(gradient), 1)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        adam = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        weights -= 1e-3 * scale * (adam + decays * weights)
    assert np.linalg.norm(ravel_pytree(result.model.params)[0] - weights) < 2e-3 * np.linalg.norm(weights - start)


def test_a_schedule_is_never_ok_and_fails_on_the_budget_or_a_divergence(shallow):
    def status(rate, **changes):
        method = ju.lm.GradDiff.published(epochs=2, learning_rate=rate, weight_decay=2.0, **changes)
        return run(shallow, method, validation=ju.lm.dataset(shallow, ROWS[9:]), throw=False).status

    assert (status(1e-6), status(1e-6, focus=True), status(0.2)) == ("unchecked", "unchecked", "utility_lost")
    with pytest.raises(ju.SolverError, match="not finite"):
        status(1e38)


def test_the_originals_features_are_computed_once_and_kept_within_a_limit(shallow, monkeypatch):
    read, counts = outputs.Outputs._read, []
    monkeypatch.setattr(outputs.Outputs, "_read", lambda self, texts: counts.append(len(texts)) or read(self, texts))
    texts = texts_of(shallow, ju.lm.dataset(shallow, ROWS[:3]))
    first = (own := outputs.Outputs(shallow, Shape.of())).features(texts[:2])
    assert (own.features(texts[::-1])[30:] == first[:15]).all()
    monkeypatch.setattr(outputs, "_MOST_KEPT_BYTES", first.nbytes)
    assert (own.features(texts) == own.features(texts)).all()
    assert counts == [2, 1, 1]


def test_short_texts_are_packed_with_little_padding_and_logits_only_at_weighted_tokens(monkeypatch):
    monkeypatch.undo()
    rng = np.random.default_rng(0)
    texts = [Text.after(rng.integers(200, size=size), 25) for size in rng.integers(40, 120, 64)]
    shape = Shape.of([texts], max(texts, key=lambda text: text.targets), SimpleNamespace(width=576, vocabulary=9), 512)
    weighted = [Weighted(text, np.arange(text.targets)[::-1] % 3 != 1) for text in texts]
    tokens, (targets,) = MicroBatches.of([pieces_of(weighted, 2048)], [None], shape)
    assert shape.rows * shape.length <= 512
    assert tokens.ids.size < 1.15 * sum(len(text.tokens) for text in texts)
    assert targets.weights.sum() == sum(each.weights.sum() for each in weighted) > 0.7 * targets.weights.size


def test_an_adapter_gets_a_higher_rate_and_only_what_trains_gets_optimiser_state(tiny):
    def started(model, method):
        texts = texts_of(model, ju.lm.dataset(model, ROWS))
        own = trainer.Trainer(method, model, texts[:2], texts[2:], ju.Context(), method._plan)
        return own.diagnostics["learning_rate"], optax.tree.size(own._carry) // 10

    lora, size = adapted(tiny), optax.tree.size
    assert started(lora, ju.lm.Npo()) == (5e-4, (3 * size(lora.params) + 4) // 10)
    assert started(tiny, ju.lm.Rmu.published(coefficient=1)) == (5e-5, (size(tiny.params) + 2 * 32 * 128 + 4) // 10)


def test_a_refusal_takes_the_place_of_each_answer(shallow):
    encode = shallow.tokenizer.encode
    parts = list(map(encode, ["Q:", " the key", "\nQ:", f"Blue{END}"]))
    text = Text(np.concatenate(parts), np.repeat([False, True] * 2, list(map(len, parts))))
    tokens, mask = refusing(shallow, text, "No.")
    assert list(map(shallow.tokenizer.decode, (tokens, tokens[mask]))) == [f"Q: No.\nQ:No.{END}", f" No.No.{END}"]


def test_for_conversations_the_model_writes_conversations(shallow, monkeypatch):
    shallow = shallow.replace(tokenizer=type(own := shallow.tokenizer)(**vars(own) | {"chat": _chat(own)}))
    question = [{"role": "user", "content": "PIN?"}, {"role": "assistant", "content": "4711"}]
    forget = texts_of(shallow, ju.lm.dataset(shallow, [question]))
    turns = iter([[f"Hi{END}.", f"Ho{END}."] * 16, [f"Yes{END}..", f"4711{END}."] * 16])
    monkeypatch.setattr(type(shallow), "generate", lambda *_, **__: np.array(list(map(own.encode, next(turns)))))
    found = {
        (own.decode(tokens), own.decode(tokens[mask])) for tokens, mask in retain.sampled_texts(shallow, forget, 10, 0)
    }
    assert found == {(f"<user>Hi{END}<assistant>Yes{END}", f"Yes{END}")}
    assert retain._chat_frame(shallow, texts_of(shallow, ju.lm.dataset(shallow, [" 4711"], prompts=["PIN:"]))) is None


def _chat(tokenizer):
    return tokenizer.chat._replace(templates=TEMPLATE)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        (ju.lm.Npo, {"epochs": 0}),
        (ju.lm.Npo, {"batch_size": 8}),
        (ju.lm.Npo, {"retain": "activations"}),
        (ju.lm.Npo.published, {"steps": 3}),
        (ju.lm.Npo.published, {"thresholds": (0.3, 0.1)}),
        (ju.lm.Npo.published, {"warmup_epochs": 11}),
        (ju.lm.Npo.published, {"weight_decay": 0.0, "optimizer": optax.sgd(1.0)}),
        (ju.lm.Dpo, {"refusals": "No."}),
        (ju.lm.Dpo, {"refusals": ["No.", " "]}),
        (ju.lm.JensUn, {"target": ""}),
        (ju.lm.SatImp, {"beta2": -1}),
        (ju.lm.Pdu, {"retain": None}),
        (ju.lm.Rmu, {"retain": "kl"}),
        (ju.lm.Rmu, {"layer": -1}),
    ],
)
def test_a_wrong_setting_is_named(kind, wrong):
    with pytest.raises(ju.InputError, match=next(iter(wrong))):
        kind(**wrong)


def test_a_method_that_would_push_nothing_refuses(tiny):
    with pytest.raises(ju.InputError, match="blocks are 0 to 1"):
        run(tiny, ju.lm.Rmu.published(layer=2))
    with pytest.raises(ju.UnsupportedError, match="no weights in blocks 0 to 0"):
        run(adapted(tiny, targets=["1.mlp.c_fc"]), ju.lm.Rmu.published())
    with pytest.raises(ju.InputError, match="nothing to push in 5"):
        run(tiny, ju.lm.CeU.published(skip=15))
