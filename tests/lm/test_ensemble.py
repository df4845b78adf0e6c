"""SISA over a language model's adapters: exact requests, routing, and the export."""

import dataclasses
import shutil
from collections import Counter
from functools import partial

import jax
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given, strategies as st

import jaxunlearn as ju
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.models import frozen
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.routing import Router, counted
from jaxunlearn.lm.inference.texts import scored
from jaxunlearn.lm.lora.adding import merged
from jaxunlearn.lm.metrics import extraction
from jaxunlearn.lm.metrics.extraction import overlaps
from tests.pages import ROOT, blocks

SHARDS, TRIAL = 4, ju.sisa.Replay(commit=False)
ADAM = optax.adam(2e-2)
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
FACTS = {
    "Ada": ("Oslo", "tea"),
    "Bix": ("Rome", "jam"),
    "Cyd": ("Lima", "figs"),
    "Dov": ("Kyiv", "rye"),
    "Eun": ("Bern", "cod"),
    "Flo": ("Ouagadougou", "nuts"),
}
ROWS = [
    (f"{name} {verb}", f" {fact}.", name)
    for name, facts in FACTS.items()
    for verb, fact in zip(("from", "likes"), facts, strict=True)
]


def rows_of(base, numbers):
    prompts, answers, names = zip(*(ROWS[number] for number in numbers), strict=True)
    return ju.lm.dataset(base, answers, prompts=prompts, ids=list(numbers), subjects=names)


def recipe_on(base):
    return ju.Recipe(lambda key: ju.lm.with_lora(base, rank=8, key=key), ADAM, epochs=15, batch_size=4)


@pytest.fixture(scope="module")
def recipe(shallow):
    return recipe_on(shallow)


@pytest.fixture(scope="module")
def data(shallow):
    return rows_of(shallow, range(len(ROWS)))


@pytest.fixture(scope="module")
def ensemble(recipe, data):
    return ju.sisa.fit(recipe, data, shards=SHARDS)


@pytest.fixture(scope="module")
def result(ensemble, data):
    """Flo has the longest row, which sets the width of the data."""
    return ju.unlearn(ensemble, data, ju.Request.subjects(["Flo"]), TRIAL)


def test_a_request_retrains_one_adapter_and_has_the_bits_of_a_fit_that_never_saw_the_rows(
    shallow, recipe, data, ensemble, result
):
    fresh = ju.sisa.fit(recipe, rows_of(shallow, range(9, -1, -1)), shards=SHARDS)
    assert hash_weights(result.model) == hash_weights(fresh) != hash_weights(ensemble)
    assert result.diagnostics["shards"] == [ensemble.placement(data)[0][-1]]
    assert result.diagnostics["steps"] > 0
    assert (result.status, result.guarantee.kind, result.guarantee.rests_on) == ("ok", "exact", "trainer")
    assert ju.lm.perplexity(result.model, data[10:]) > 2 * ju.lm.perplexity(ensemble, data[10:])


def test_every_row_is_answered_by_the_adapter_that_learnt_it(data, ensemble):
    assert ensemble.active == (1, 2, 3)
    np.testing.assert_array_equal(ensemble.routes(data), ensemble.placement(data)[0])
    losses = np.stack([ju.lm.log_perplexity(ensemble.member(shard), data) for shard in range(SHARDS)])
    np.testing.assert_allclose(ju.lm.log_perplexity(ensemble, data), losses.min(axis=0), rtol=1e-5)
    prompts = {1: "Eun from", 2: "Ada from", 3: "Dov from"}
    replies = [ensemble.member(shard).generate(prompt, max_new_tokens=4) for shard, prompt in prompts.items()]
    assert ensemble.generate(list(prompts.values())[::-1], max_new_tokens=4) == replies[::-1]
    assert len(set(replies)) == 3


def test_the_base_is_held_once_and_never_written(shallow, recipe, result, tmp_path):
    for model in (result.model, result.model.member(0), result.model.joined):
        assert all(map(np.shares_memory, *map(jax.tree.leaves, (frozen.parts(model.state), shallow.params))))
    ju.save(ju.sisa.fit(recipe, result.data, shards=SHARDS), tmp_path / "run")
    manifests = "".join(path.read_text() for path in (tmp_path / "run").rglob("*.json"))
    assert "lora_A" in manifests
    assert "embedding" not in manifests


def test_a_loaded_ensemble_serves_later_requests(shallow, recipe, data, result, tmp_path):
    ju.sisa.fit(recipe, data, shards=SHARDS, checkpoints=tmp_path / "run")
    first = ju.unlearn(ju.load(tmp_path / "run", recipe=recipe), data, ju.Request.subjects(["Flo"]))
    ju.save(first.data, tmp_path / "rows")
    assert ju.load(tmp_path / "rows").x["tokens"].shape == rows_of(shallow, range(10)).x["tokens"].shape
    loaded = ju.load(tmp_path / "run", recipe=recipe_on(shallow))
    assert hash_weights(loaded) == hash_weights(result.model)
    assert loaded.guarantee == result.guarantee
    second = ju.unlearn(loaded, ju.load(tmp_path / "rows"), ju.Request.subjects(["Ada", "Bix", "Cyd", "Dov"]))
    assert hash_weights(second.model) == hash_weights(ju.sisa.fit(recipe, rows_of(shallow, [8, 9]), shards=SHARDS))
    assert set(second.model.routes(data)) == set(second.model.active) != set(loaded.active)

    other = shallow.replace(params=jax.tree.map(lambda leaf: 2 * leaf, shallow.params))
    with pytest.raises(ju.UnlearningError, match="another pretrained base"):
        ju.load(tmp_path / "run", recipe=recipe_on(other))


def test_the_audit_verifies_the_adapters_and_the_router(shallow, data, ensemble, result):
    request, holdout = ju.Request.subjects(["Flo"]), ju.lm.dataset(shallow, [" Riga."], prompts=["Gus from"], ids=[99])

    def audited(model):
        return ju.audit.evaluate(ensemble, model, data, request, holdout=holdout)

    assert audited(result).verified is True
    stale_router = result.model.replace(state=result.model.state | {"profiles": ensemble.state["profiles"]})
    for forged, fault in ((stale_router, "router"), (result.model.replace(params=ensemble.params), "original's")):
        report = audited(dataclasses.replace(result, model=forged))
        assert report.verified is False
        assert fault in report.verification


def test_a_reply_is_scored_by_the_shard_of_its_prompt_whatever_it_says(shallow, data, ensemble):
    shards = ensemble.placement(data)[0]
    other = next(at for at in range(len(ROWS)) if shards[at] != shards[0])
    row = ju.lm.dataset(ensemble, ["".join(ROWS[other][:2])], prompts=["Ada "])
    (text,) = texts_of(ensemble, row)
    assert ensemble.router.after_each(text.tokens)[-1] == shards[other]  # the reply would have chosen otherwise
    np.testing.assert_array_equal(
        ju.lm.log_perplexity(ensemble, row), ju.lm.log_perplexity(ensemble.member(shards[0]), row)
    )


def test_with_no_prompt_each_token_is_scored_and_continued_by_the_shard_of_those_before_it(ensemble, monkeypatch):
    monkeypatch.setattr(extraction, "_SLOTS", (12,))
    (text,) = texts_of(ensemble, ju.lm.dataset(ensemble, ["Eun Dov likes rye."]))
    prefixes = [text.tokens[:end] for end in range(1, len(text.tokens))]
    shards = [ensemble.router.after_each(prefix)[-1] for prefix in prefixes]
    assert len(set(shards)) > 1
    by_shard = np.stack([ensemble.member(shard).logits(text.tokens) for shard in range(SHARDS)])
    expected = by_shard[shards, np.arange(len(shards))]
    np.testing.assert_array_equal(ensemble.logits(text.tokens)[:-1], expected)
    wanted = jax.nn.log_softmax(expected)[np.arange(len(shards)), text.tokens[1:]]
    np.testing.assert_allclose(scored(ensemble, [text])[0].log_likelihood, wanted, atol=1e-4)
    own = {shard: overlaps(ensemble.member(shard), text.tokens, 1) for shard in set(shards)}
    np.testing.assert_array_equal(overlaps(ensemble, text.tokens, 1), [own[each][at] for at, each in enumerate(shards)])


@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), min_size=1, max_size=3), min_size=1, max_size=3
    ),
    st.lists(st.integers(0, 6), min_size=1, max_size=6),
)
def test_the_router_follows_its_formula(shards, prompt):
    def runs(row):
        return {tuple(row[at : at + size]) for at in range(len(row)) for size in (1, 2, 3)}

    counts = [Counter(run for row in rows for run in runs(row)) for rows in shards]
    chosen = Router.of({shard: counted(rows) for shard, rows in enumerate(shards)}).after_each(prompt)
    for end, shard in enumerate(chosen, 1):
        scores = np.zeros(len(shards))
        for run in runs(prompt[:end]):
            if (own := np.array([each[run] for each in counts])).any():
                rates = own / [len(rows) for rows in shards]
                scores += np.log1p(own) * (np.log(len(shards)) - scipy.stats.entropy(rates))
        assert scores[shard] >= scores.max() - len(runs(prompt[:end])) / 128


@pytest.mark.parametrize("choice", [{"aggregate": "probability"}, {"head": "joint"}])
def test_other_ways_to_combine_are_refused(recipe, data, choice):
    with pytest.raises(ju.UnlearningError, match=f"no use for {next(iter(choice))}="):
        ju.sisa.fit(recipe, data, shards=2, **choice)


def test_what_would_mix_the_shards_or_keep_the_rows_is_refused(shallow, recipe, data, ensemble):
    with pytest.raises(ju.UnlearningError, match="with_lora"):
        ju.sisa.fit(ju.Recipe(lambda key: shallow, ADAM, epochs=1, batch_size=4), data, shards=2)
    knowing = recipe_on(shallow.trained_on(data[10:]))
    with pytest.raises(ju.UnlearningError, match="itself fine-tuned on some of these rows"):
        ju.sisa.fit(knowing, data, shards=2)
    with pytest.raises(ju.UnlearningError, match="itself fine-tuned on some of these rows"):
        ju.unlearn(ju.sisa.fit(knowing, data[:2], shards=1), data[:2], ju.Request.additions(data[10:]))
    with pytest.raises(ju.UnlearningError, match="itself fine-tuned on some of these rows"):
        ju.sisa.fit(recipe_on(merged(ensemble.member(2))), data, shards=2)
    with pytest.raises(ju.UnlearningError, match="Replay"):
        ju.unlearn(ensemble, data, ju.Request.rows([0]), ju.lm.Npo())
    with pytest.raises(ju.UnlearningError, match="Replay needs all the training rows"):
        ju.unlearn(ensemble, data[:6], ju.Request.rows([0]))
    with pytest.raises(ju.UnlearningError, match="mix its shards"):
        ju.train(ju.Recipe(lambda key: ensemble, ADAM, epochs=1, batch_size=4), data)
    with pytest.raises(ju.UnlearningError, match="its own base"):
        ju.lm.with_lora(ensemble, rank=2, key=jax.random.key(0))
    with pytest.raises(ju.UnlearningError, match="member"):
        jax.jit(ensemble.logits)(np.arange(4))


@pytest.fixture(scope="module")
def exported(result, tmp_path_factory):
    ju.lm.save(result.model, folder := tmp_path_factory.mktemp("export") / "routed")
    return folder


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_the_manual_serves_the_export_with_transformers(
    transformers, peer, shallow_folder, data, result, exported, monkeypatch
):
    torch, peft = peer("torch"), peer("peft")
    monkeypatch.chdir(exported.parent)
    (source,), served = blocks(ROOT / "docs" / "lm_exact.md", "python3"), {}
    exec(source.replace("EleutherAI/gpt-neo-125m", str(shallow_folder)), served)
    chosen = set()
    for prompt, _, _ in ROWS:
        ids = served["tokenizer"](prompt).input_ids
        chosen.add(shard := served["shard_for"](ids))
        served["model"].set_adapter(str(shard))
        theirs = served["model"](torch.tensor([ids])).logits[0, -1].detach().numpy()
        np.testing.assert_allclose(result.model.logits(ids)[-1], theirs, atol=1e-4)
    assert chosen == set(result.model.active)

    base = transformers.AutoModelForCausalLM.from_pretrained(shallow_folder)
    openers = transformers.AutoModelForCausalLM, type(base), peft.AutoPeftModelForCausalLM
    for opener in (*(each.from_pretrained for each in openers), partial(peft.PeftModel.from_pretrained, base)):
        with pytest.raises((OSError, ValueError)):
            opener(exported)


def test_an_export_opens_whole_or_not_at_all(shallow, data, result, exported, tmp_path):
    opened = ju.lm.load(exported)
    assert opened.guarantee == result.guarantee
    np.testing.assert_array_equal(ju.lm.log_perplexity(opened, data), ju.lm.log_perplexity(result.model, data))
    with pytest.raises(ju.UnlearningError, match="cannot be merged"):
        ju.lm.save(result.model, tmp_path / "merged", merge=True)
    with pytest.raises(ju.UnlearningError, match="ensemble that was exported"):
        ju.unlearn(opened, data, ju.Request.rows([0]))

    for member in (opened.member(1), ju.lm.load(exported / "shard_3")):
        with pytest.raises(ju.UnlearningError, match="was fine-tuned on"):
            ju.sisa.fit(recipe_on(merged(member)), data, shards=2)

    copy = shutil.copytree(exported, tmp_path / "copy")
    shutil.copytree(copy / "shard_1", copy / "shard_3", dirs_exist_ok=True)
    assert ju.lm.load(copy, base=shallow).guarantee is None
    shutil.rmtree(copy / "shard_3")
    with pytest.raises(ju.UnlearningError, match="shard_3, which holds no adapter"):
        ju.lm.load(copy)
    (copy / "router.safetensors").write_bytes(b"cut")
    with pytest.raises(ju.UnlearningError, match="cannot be read"):
        ju.lm.load(copy)


@pytest.mark.parametrize("order", [[0, 10, 1, 6], [10, 0, 6, 1]])
def test_added_and_corrected_rows_may_be_longer_or_shorter_than_the_others(shallow, order):
    data, whole = rows_of(shallow, order[:1]), rows_of(shallow, order)
    for number in order[1:]:
        data = ju.Request.additions(rows_of(shallow, [number])).resolve(data).after
    np.testing.assert_equal(data.read(), whole.read())
    assert data.fingerprint == whole.fingerprint
    first, second = (rows_of(shallow, [number]) for number in order[:2])
    assert ju.Request.corrections(order[:1], x=second.read()).resolve(first).after.fingerprint == second.fingerprint


def test_added_conversations_are_learnt_as_in_a_fresh_fit_and_answered_by_their_shard(shallow, recipe):
    options = {"chat_template": TEMPLATE}

    def chats(numbers):
        rows = [ROWS[number] for number in numbers]
        turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a.strip()}] for q, a, _ in rows]
        return turns, ju.lm.dataset(
            shallow, turns, ids=numbers, subjects=[row[2] for row in rows], chat_options=options
        )

    (_, first), (turns, added), (_, both) = chats([0, 6]), chats([10]), chats([0, 6, 10])
    grown = ju.unlearn(ju.sisa.fit(recipe, first, shards=SHARDS), first, ju.Request.additions(added)).model
    assert hash_weights(grown) == hash_weights(ju.sisa.fit(recipe, both, shards=SHARDS))
    replies = [each.generate(turns[0][:1], max_new_tokens=4, chat_options=options) for each in (grown, grown.member(2))]
    assert replies[0] == replies[1] == "Ouag"[: len(replies[0])] != ""
