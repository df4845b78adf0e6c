import copy
import pickle
import zlib

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression

import jaxunlearn as ju

HEADS = [{"features": 96}, {"head": "logistic"}]
WORDS = {"card": "card lost pin chip", "loan": "loan rate debt owe", "app": "app login crash phone"}


def counted(texts):
    """Words hashed into twelve counts, with a little that is the text's own."""
    rows = [np.bincount([zlib.crc32(word.encode()) % 12 for word in text.split()], minlength=12) for text in texts]
    return np.array(rows) + [np.random.default_rng(zlib.crc32(text.encode())).random(12) for text in texts]


def messages(count, seed=0, first=0, **columns):
    random = np.random.default_rng(seed)
    y = np.resize(list(WORDS), count)
    texts = [" ".join([*random.choice(WORDS[label].split(), 3), f"n{seed}x{at}"]) for at, label in enumerate(y)]
    ids = first + np.arange(count)
    return ju.Dataset(texts, y, ids=ids, subjects=[f"p{each // 3}" for each in ids], **columns)


TEST = messages(12, seed=99).x.tolist()


def assert_fresh(result, encoder=counted, **head):
    data = result.data
    order = np.random.default_rng(0).permutation(len(data))
    weights = None if data.weights is None else data.weights[order]
    fresh = ju.pretrained.fit(encoder, ju.Dataset(list(data.x[order]), data.y[order], weights=weights), **head)
    assert (result.status, result.guarantee.kind) == ("ok", "exact")
    assert result.model.classes.tolist() == sorted(set(data.y))
    np.testing.assert_allclose(result.model.logits(TEST), fresh.logits(TEST), rtol=0, atol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_ridge_head_approaches_kernel_ridge_regression(weighted):
    weights = np.random.default_rng(0).uniform(0, 5, 30) if weighted else None
    data = messages(30, weights=weights)
    model = ju.pretrained.fit(counted, data, features=1500, l2=2.0, bandwidth=2.0, sharpness=1.0)
    x = counted(data.x)
    assert float(model.state["spread"]) == pytest.approx(np.median(np.linalg.norm(x - x.mean(0), axis=1)), rel=0.13)
    peer = KernelRidge(alpha=2.0, kernel="rbf", gamma=1 / (8 * float(model.state["spread"]) ** 2))
    peer.fit(x, data.y[:, None] == model.classes, sample_weight=weights)
    np.testing.assert_allclose(model.logits(TEST), peer.predict(counted(TEST)), atol=0.03)


@pytest.mark.parametrize("forgotten", [ju.Request.subjects(["p1"]), ju.Request.classes(["app"])])
def test_the_logistic_head_is_scikit_learns_on_the_rows_that_remain(forgotten):
    data = messages(60)
    result = ju.unlearn(ju.pretrained.fit(counted, data, head="logistic", l2=0.5), data, forgotten)
    spread = float(ju.pretrained.fit(counted, result.data, features=1).state["spread"])
    peer = LogisticRegression(C=1 / (0.5 * spread**2), solver="newton-cholesky", tol=1e-12)
    peer.fit(counted(result.data.x).astype(np.float32).astype(float), result.data.y)
    np.testing.assert_allclose(result.model.probabilities(TEST), peer.predict_proba(counted(TEST)), atol=1e-6)
    assert result.model.predict(TEST).tolist() == peer.predict(counted(TEST)).tolist()


def test_the_logistic_head_takes_embeddings_far_from_the_origin_as_it_does_others():
    data = messages(60)
    x = np.round(64 * counted(data.x))
    near, far = (ju.pretrained.fit(np.asarray, ju.Dataset(each, data.y), head="logistic") for each in (x, x + 2**22))
    np.testing.assert_allclose(far.logits(x + 2**22), near.logits(x), atol=1e-8)


def request_of(kind, data, random, number):
    ids = random.choice(data.ids, 2, replace=False)
    new = messages(3, number + 1, 1000 + 3 * number, weights=None if data.weights is None else [0.5, 1, 9])
    return {
        "rows": lambda: ju.Request.rows(ids),
        "person": lambda: ju.Request.subjects([random.choice(data.subjects)]),
        "class": lambda: ju.Request.classes([random.choice(data.y)]) if len(set(data.y)) > 2 else ju.Request.rows(ids),
        "label": lambda: ju.Request.corrections(ids, y=random.choice(["card", "zero"], 2)),
        "text": lambda: ju.Request.corrections(ids, x=list(new.x[:2])),
        "copies": lambda: ju.Request.corrections(ids, x=list(data.x[:1]) * 2, y=[data.y[0]] * 2),
        "add": lambda: ju.Request.additions(new),
    }[kind]()


KINDS = st.lists(st.sampled_from(["rows", "person", "class", "label", "text", "copies", "add"]), min_size=1, max_size=8)


@pytest.mark.parametrize("head", HEADS)
@settings(max_examples=15)
@given(kinds=KINDS, seed=st.integers(0, 999), weighted=st.booleans(), copied=st.booleans())
def test_any_requests_in_turn_give_the_fresh_fit(head, kinds, seed, weighted, copied):
    random = np.random.default_rng(seed)
    data = messages(90, weights=random.choice([0.25, 1, 3], 90) if weighted else None)
    model = ju.pretrained.fit(counted, data, **head)
    for number, kind in enumerate(kinds):
        result = ju.unlearn(model, data, request_of(kind, data, random, number))
        model, data = copy.deepcopy(result.model) if copied else result.model, result.data
    assert_fresh(result, **head)


def test_a_request_embeds_only_new_inputs_and_leaves_the_model_that_it_was_given():
    seen = []

    def encoder(texts):
        seen.extend(texts)
        return counted(texts)

    data, new = messages(60), messages(2, 1, 100)
    model = ju.pretrained.fit(encoder, data, features=96)
    before = model.logits(TEST)
    seen.clear()
    parts = [ju.Request.subjects(["p0"]), ju.Request.corrections([7], y=["app"]), ju.Request.corrections([9], x=["hi"])]
    result = ju.unlearn(model, data, ju.Request.combine([*parts, ju.Request.additions(new)]))
    assert sorted(seen) == sorted(["hi", *new.x, *model.encoder.probes.x])
    assert result.diagnostics["embedded"] == 3
    assert_fresh(result, features=96)
    assert np.array_equal(model.logits(TEST), before)
    seen.clear()
    result = ju.unlearn(model, data, ju.Request.rows([50]))
    assert not seen
    assert_fresh(result, features=96)


def test_the_scale_is_chosen_again_when_the_rows_that_set_it_leave():
    def encoder(texts):
        return counted(texts) * np.array([[1 if "n0x" in text else 30] for text in texts])

    near, far = messages(45), messages(21, 1, 100)
    data = ju.Request.additions(far).resolve(near).after
    model = ju.pretrained.fit(encoder, data, features=96)
    result = ju.unlearn(model, data, ju.Request.rows(far.ids))
    assert result.model.state["spread"] < model.state["spread"] / 2
    assert_fresh(result, encoder, features=96)


def test_the_default_penalty_follows_the_number_of_classes():
    data = ju.Dataset(messages(96).x, np.arange(96) % 32)
    assert_fresh(ju.unlearn(ju.pretrained.fit(counted, data, features=96), data, ju.Request.classes([5])), features=96)


def test_partial_data_serves_and_a_row_that_was_not_trained_on_is_refused():
    data = messages(60)
    model, fresh = (ju.pretrained.fit(counted, rows, features=96) for rows in (data, data[2:]))
    some = ju.Dataset(list(data.x[:2]), data.y[:2], partial=True)
    result = ju.unlearn(model, some, ju.Request.rows([0, 1]))
    np.testing.assert_allclose(result.model.logits(TEST), fresh.logits(TEST), atol=1e-6)
    for used, rows in ((result.model, some), (model, ju.Dataset(list(data.x[:1]), ["app"], partial=True))):
        with pytest.raises(ju.RequestError, match="not trained on the rows with ids 0"):
            ju.unlearn(used, rows, ju.Request.rows([0]))


@pytest.mark.parametrize("head", HEADS)
def test_a_mapped_or_edited_model_is_fitted_afresh(head):
    data = messages(60)
    model = ju.pretrained.fit(counted, data, **head)
    edited = model.replace(state=jax.tree.map(np.abs, model.state), params=jax.tree.map(np.cos, model.params))
    for other in (jax.tree.map(np.copy, model), edited, copy.deepcopy(edited)):
        assert_fresh(ju.unlearn(other, data, ju.Request.rows([4])), **head)


def test_revoked_columns_are_zero_in_training_and_afterwards():
    data = messages(60)
    x, test = counted(data.x), counted(TEST)
    rows = ju.Dataset(x, data.y)
    result = ju.unlearn(ju.pretrained.fit(np.tanh, rows, features=96), rows, ju.Request.features([2]))
    kept = np.arange(12) != 2
    fresh = ju.pretrained.fit(np.tanh, ju.Dataset(x * kept, data.y), features=96)
    np.testing.assert_allclose(result.model.logits(test), fresh.logits(test * kept), atol=1e-6)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("weights", [[1, 1], [40, 1]])
def test_nothing_saved_or_pickled_knows_of_a_forgotten_person(head, weights, text_encoder, tmp_path):
    others, texts, labels = messages(60), ["my secret is 4711", "zebra card"], ["a label of her very own", "card"]
    person = ju.Dataset(texts, labels, ids=[7001, 7002], subjects=["Quintana"] * 2, weights=weights)
    data = ju.Request.additions(person).resolve(others).after
    model = ju.pretrained.fit(text_encoder, data, **head)
    result = ju.unlearn(model, data, ju.Request.subjects(["Quintana"]))
    ju.save(result.model, tmp_path / "model")
    loaded = ju.load(tmp_path / "model")

    secrets = [row[:4].tobytes() for row in text_encoder.embed(person)]
    assert all(secret in pickle.dumps(model) for secret in secrets)
    secrets += [word.encode(code) for word in (*texts, "Quintana", "very own") for code in ("utf-8", "utf-32-le")]
    for kept in (result, loaded):
        assert not [secret for secret in secrets if secret in pickle.dumps(kept)]
    # Better than any search: it is what a fit that never saw her saves.
    (settings, arrays), (expected, fresh) = loaded.export(), ju.pretrained.fit(text_encoder, others, **head).export()
    assert (settings, arrays.keys()) == (expected, fresh.keys())
    for name, array in arrays.items():
        assert array.dtype == fresh[name].dtype
        if name.startswith("params") and head.get("head"):
            np.testing.assert_allclose(array, fresh[name], atol=1e-10)
        else:
            assert array.tobytes() == fresh[name].tobytes(), name
    assert loaded.guarantee == result.guarantee
    assert_fresh(ju.unlearn(loaded, result.data, ju.Request.rows([3])), text_encoder, **head)


def test_loading_asks_for_the_function_and_refuses_another(tmp_path):
    model = ju.pretrained.fit(counted, messages(30), features=96)
    ju.save(model, tmp_path)
    with pytest.raises(ju.StorageError, match="encoder=function"):
        ju.load(tmp_path)
    for other in (
        lambda texts: counted(texts) * 1.001,
        lambda texts: counted(texts)[:, 1:],
        lambda texts: counted([text[:999] for text in texts]),
    ):
        with pytest.raises(ju.StorageError, match="not the function"):
            ju.load(tmp_path, encoder=other)
    for given_again in ({"encoder": lambda texts: counted(texts)}, {"like": model}):
        assert np.array_equal(ju.load(tmp_path, **given_again).logits(TEST), model.logits(TEST))


def test_a_function_that_knows_only_real_rows_is_checked_on_some(tmp_path):
    data = messages(30)
    table = dict(zip(data.x, counted(data.x), strict=True))

    def looked_up(texts):
        return np.array([table[text] for text in texts])

    ju.save(model := ju.pretrained.fit(looked_up, data, features=96), tmp_path)
    with pytest.raises(ju.StorageError, match="source="):
        ju.load(tmp_path, encoder=looked_up)
    with pytest.raises(ju.StorageError, match="not the function"):
        ju.load(tmp_path, encoder=lambda texts: -looked_up(texts), source=data)
    assert np.array_equal(ju.load(tmp_path, encoder=looked_up, source=data).logits(data), model.logits(data))


def test_a_function_gets_images_of_any_size_as_pillow_images(tmp_path):
    def colour(images):
        return np.array([image.resize((1, 1)).getpixel((0, 0)) for image in images])

    images = [np.full((5 + at, 9, 3), [200 * (at % 2), at, 9], np.uint8) for at in range(8)]
    ju.save(ju.pretrained.fit(colour, ju.Dataset(images, ["dark", "red"] * 4), features=96), tmp_path)
    assert ju.load(tmp_path, encoder=colour).predict(images[1:3]).tolist() == ["red", "dark"]
    assert ju.load(tmp_path, encoder=colour).predict(images[1:2]).tolist() == ["red"]


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda texts: np.where([["n0x70" in text] for text in texts], np.nan, counted(texts)), "NaN.*ids 70"),
        (lambda texts: counted(texts) * 1e300, "infinity"),
        (lambda texts: counted(texts)[:, None], "one vector a row"),
        (lambda texts: counted(texts)[:1], "one vector a row"),
        (lambda texts: np.ones((len(texts), len(texts))), "keep one width"),
        (lambda texts: {"features": texts}, "array of numbers"),
        (lambda texts: counted(texts) / max(map(len, texts)), "other rows in its batch"),
        (lambda texts: np.random.default_rng().random((len(texts), 9)), "dropout"),
        ("sentence-transformers/all-MiniLM-L6-v2", "ju.pretrained.load"),
    ],
)
def test_a_faulty_encoder_is_refused(encoder, message):
    with pytest.raises(ju.InputError, match=message):
        ju.pretrained.fit(encoder, messages(80), features=96)


def test_one_long_text_that_changes_its_neighbours_is_found_in_any_batch():
    def padded(texts):
        return counted(texts) / (1 + max(map(len, texts)) // 64)

    data = ju.Request.corrections([133], x=["card " * 20]).resolve(messages(300)).after
    with pytest.raises(ju.InputError, match="other rows in its batch"):
        ju.pretrained.fit(padded, data, features=96)


@pytest.mark.parametrize("words", [["card", "loan", "app", "pin"], ["card", "was", "to", "loan", "app"]])
def test_a_function_that_has_changed_cannot_add_rows_or_be_pickled(words, tmp_path):
    words = list(words)

    def vocabulary(texts):
        return [[text.split().count(word) for word in words] for text in texts]

    data = messages(30)
    model = ju.pretrained.fit(vocabulary, data, features=96)
    with pytest.raises(ju.UnsupportedError, match="forgotten rows included"):
        pickle.dumps(model)
    ju.save(model, tmp_path)
    words[-2:] = words[:-3:-1]
    with pytest.raises(ju.InputError, match="has changed since"):
        ju.unlearn(model, data, ju.Request.additions(messages(2, 1, 100)))
    with pytest.raises(ju.StorageError, match="source="):
        ju.load(tmp_path, encoder=vocabulary)


def test_one_row_at_a_time_serves_a_function_that_depends_on_its_batch():
    def padded(texts):
        return counted(texts) / max(map(len, texts))

    data = messages(30)
    model = ju.pretrained.fit(padded, data, features=96, batch_size=1)
    assert_fresh(ju.unlearn(model, data, ju.Request.rows([0])), padded, features=96, batch_size=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": 3_000_000}, "bytes, over the limit.*fewer features"),
        ({"head": "logistic", "features": 9}, "has no 'features'"),
        ({"head": "svm"}, "head must be"),
        ({"l2": 0}, "l2 must be"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ju.InputError, match=message):
        ju.pretrained.fit(counted, messages(9), **arguments)


def test_the_audit_and_a_retrain_take_a_head_on_raw_rows():
    data, request, holdout = messages(90), ju.Request.classes(["app"]), messages(90, 5, 500)

    def trainer(rows, seed):
        return ju.pretrained.fit(counted, rows, features=96)

    model = trainer(data, 0)
    assert_fresh(ju.unlearn(model, data, request, ju.Retrain(trainer)), features=96)
    references = ju.audit.references(trainer, data, request, count=2)
    result = ju.unlearn(model, data, request)
    assert (
        ju.audit.evaluate(model, result, data, request, holdout=holdout, references=references).verdict
        == "no_leak_detected"
    )
