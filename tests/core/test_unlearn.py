import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn import Guarantee, Request

X = np.array([[1.0, 2], [3, 4], [5, 9], [7, 1], [1, 2]])
Y = np.array([0, 1, 0, 1, 0])
DATA = ju.Dataset(X, Y)


def train(data, seed=0):
    """A model whose weights are the mean row, so that a retrain can be worked out by hand."""
    return ju.Model.from_fn(lambda params, x: x * params, data.x.mean(axis=0) + seed)


@dataclasses.dataclass
class Stub:
    needs: frozenset = frozenset()
    claims: dict = dataclasses.field(default_factory=dict)
    context: ju.Context | None = None

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        self.context = context
        return ju.Outcome(model, **self.claims)


class Downdate:
    """A user's own method, which needs only the forget rows."""

    needs = frozenset()

    def check(self, model, change):
        if len(change.replacement):
            raise ju.UnsupportedError("Downdate only deletes.")

    def apply(self, model, change, context):
        mean = (model.params * len(change.before) - change.forget.x.sum(axis=0)) / len(change.after)
        return ju.Outcome(model.replace(params=mean), diagnostics={"rows": len(change.forget)})


def test_a_users_method_plugs_in_and_claims_nothing_by_default():
    model = train(DATA)
    result = ju.unlearn(model, DATA, Request.rows([1, 2]), Downdate())
    assert isinstance(Downdate(), ju.Method)
    assert_allclose(result.model.params, [3, 5 / 3])
    assert (result.guarantee.kind, result.status, result.diagnostics) == ("empirical", "unchecked", {"rows": 2})
    assert result.data.ids.tolist() == [0, 3, 4]
    assert (model.params.tolist(), model.guarantee, len(DATA)) == ([3.4, 3.6], None, 5)
    with pytest.raises(ju.UnsupportedError, match="only deletes"):
        ju.unlearn(model, DATA, Request.features([0]), Downdate())


def test_retrain_is_exact_and_clears_an_earlier_weak_guarantee():
    first = ju.unlearn(train(DATA), DATA, Request.rows([1]), Stub())
    second = ju.unlearn(first.model, first.data, Request.rows([2]), ju.Retrain(train), seed=10)
    assert_allclose(second.model.params, [13, 10 + 5 / 3])
    assert (second.guarantee, second.status) == (Guarantee("exact", tolerance=0, rests_on="trainer"), "ok")


def certified(epsilon, delta, budget_left):
    return Guarantee("certified", epsilon=epsilon, delta=delta, budget_left=budget_left)


@pytest.mark.parametrize(
    ("earlier", "latest", "expected"),
    [
        (Guarantee("empirical"), Guarantee("exact", tolerance=0), Guarantee("empirical")),
        (Guarantee("exact", tolerance=0), certified(1, 0.1, 3), certified(1, 0.1, 3)),
        (certified(1, 0.1, 3), Guarantee("exact", tolerance=1), certified(1, 0.1, 3)),
        (certified(1, 0.1, 3), Guarantee("empirical"), Guarantee("empirical")),
        (Guarantee("exact", tolerance=1e-3), Guarantee("exact", tolerance=0), Guarantee("exact", tolerance=1e-3)),
        (
            Guarantee("exact", tolerance=0, rests_on="trainer"),
            Guarantee("exact", tolerance=1e-9),
            Guarantee("exact", tolerance=1e-9, rests_on="trainer"),
        ),
        (certified(2, 0.1, 3), certified(1, 0.2, 1), certified(2, 0.2, 1)),
    ],
)
def test_the_weakest_guarantee_wins(earlier, latest, expected):
    first = ju.unlearn(train(DATA), DATA, Request.rows([1]), Stub(claims={"guarantee": earlier}))
    second = ju.unlearn(first.model, first.data, Request.rows([2]), Stub(claims={"guarantee": latest}))
    assert second.guarantee == second.model.guarantee == expected


def test_the_result_says_when_a_copy_of_a_forgotten_row_remains():
    result = ju.unlearn(train(DATA), DATA, Request.rows([0]), Stub())
    assert result.diagnostics["duplicates"] == [4]
    assert "copies of forgotten rows remain, with ids 4" in repr(result)
    assert "duplicates" not in ju.unlearn(train(DATA), DATA, Request.rows([0, 4]), Stub()).diagnostics


@pytest.mark.parametrize(
    ("need", "rows", "message"),
    [("all_rows", [0], "partial"), ("retain", [0, 1], "retain rows"), ("validation", [0], "validation=")],
)
def test_an_unmet_need_raises_and_names_another_method(need, rows, message):
    method = Stub(frozenset({need}))
    with pytest.raises(ju.UnsupportedError, match=f"Stub needs .*{message}.*Retrain"):
        ju.unlearn(train(DATA), ju.Dataset(X[:2], Y[:2], partial=True), Request.rows(rows), method)
    assert method.context is None


def test_the_context_carries_the_seed_and_validation_rows_without_revoked_columns():
    method = Stub(frozenset({"validation", "retain", "all_rows"}))
    data = ju.Dataset(np.eye(2), [0, 1])
    ju.unlearn(train(data), data, Request.features([0]), method, seed=7, validation=ju.Dataset([[8, 9]], [0]))
    assert method.context.key == jax.random.key(7)
    assert method.context.validation.x.tolist() == [[0, 9]]


def test_stale_data_is_refused_and_equal_data_is_accepted():
    first = ju.unlearn(train(DATA), DATA, Request.rows([0]), Stub())
    with pytest.raises(ju.InputError, match="4 rows, not 5"):
        ju.unlearn(first.model, DATA, Request.rows([1]), Stub())
    with pytest.raises(ju.InputError, match="other values"):
        ju.unlearn(first.model, ju.Dataset(X[1:], 1 - Y[1:]), Request.rows([1]), Stub())
    assert len(ju.unlearn(first.model, ju.Dataset(X[:0:-1], Y[:0:-1]), Request.rows([1]), Stub()).data) == 3


def test_complete_data_is_recognised_after_a_request_on_partial_data():
    model = train(DATA).trained_on(DATA)
    first = ju.unlearn(model, ju.Dataset(X[:1], Y[:1], partial=True), Request.rows([0]), Stub())
    assert len(ju.unlearn(first.model, DATA[1:], Request.rows([1]), Stub()).data) == 3
    with pytest.raises(ju.InputError, match="not trained on"):
        ju.unlearn(first.model, DATA, Request.rows([1]), Stub())


def test_a_revoked_column_is_zero_in_every_later_input():
    first = ju.unlearn(train(DATA), DATA, Request.features([1]), Stub())
    assert_allclose(first.model.logits([[1, 1000]]), [[3.4, 0]])
    assert_allclose(jax.jit(lambda model, x: model.logits(x))(first.model, X[:1]), [[3.4, 0]], rtol=1e-6)
    assert not ju.unlearn(first.model, DATA, Request.rows([0]), Stub()).data.x[:, 1].any()
    with pytest.raises(ju.InputError, match="Columns 1 are revoked"):
        first.model.logits([[1]])
    with pytest.raises(ju.InputError, match="Columns 1 are revoked"):
        ju.unlearn(first.model, ju.Dataset(X[:, :1], Y), Request.rows([0]), Stub())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": object()}, "must be a Model"),
        ({"data": X}, "must be a Dataset"),
        ({"request": [1]}, "must be a Request"),
        ({"request": Request.rows(range(5))}, "nothing to train on"),
        ({"data": ju.Dataset(X, Y, weights=[0, 1, 0, 0, 0])}, "nothing to train on"),
        ({"method": Stub}, "an instance"),
        ({"method": "newton"}, "an instance"),
        ({"method": Stub(frozenset({"retained"}))}, "not 'retained'"),
        ({"method": Stub(claims={"status": "fine"})}, "not 'fine'"),
        ({"method": Stub(claims={"guarantee": "exact"})}, "ju.Guarantee"),
        ({"method": ju.Retrain(lambda data, seed: None)}, "returned NoneType"),
        ({"seed": 1.5}, "seed"),
        ({"validation": DATA[2:3]}, "training rows with ids 2"),
        ({"validation": DATA[:0]}, "no rows"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ju.UnlearningError, match=message):
        ju.unlearn(**{"model": train(DATA), "data": DATA, "request": Request.rows([1]), "method": Stub()} | arguments)


@pytest.mark.parametrize(
    "fields",
    [{"kind": "sure"}, {"kind": "exact"}, {"kind": "exact", "tolerance": np.nan}, {"kind": "empirical", "epsilon": 1}],
)
def test_a_guarantee_has_just_the_numbers_of_its_kind(fields):
    with pytest.raises(ju.InputError):
        Guarantee(**fields)


@pytest.mark.parametrize("status", ["target_not_reached", "utility_lost"])
def test_a_failed_request_raises_with_its_result(status):
    failing = Stub(claims={"status": status, "diagnostics": {"class_accuracy": 0.5}})
    with pytest.raises(ju.ForgettingError, match=r"class_accuracy 0\.5") as caught:
        ju.unlearn(train(DATA), DATA, Request.rows([1]), failing)
    assert (caught.value.result.status, caught.value.result.data.ids.tolist()) == (status, [0, 2, 3, 4])
    assert ju.unlearn(train(DATA), DATA, Request.rows([1]), failing, throw=False).status == status


def test_no_result_is_ok_on_top_of_a_failed_one_until_a_retrain(tmp_path):
    failing, passing = Stub(claims={"status": "target_not_reached"}), Stub(claims={"status": "ok"})
    failed = ju.unlearn(train(DATA), DATA, Request.rows([1]), failing, throw=False)
    ju.save(failed.model, tmp_path / "model")
    loaded = ju.load(tmp_path / "model", like=train(DATA))
    with pytest.raises(ju.ForgettingError, match="earlier request"):
        ju.unlearn(loaded, failed.data, Request.rows([2]), passing)
    second = ju.unlearn(loaded, failed.data, Request.rows([2]), passing, throw=False)
    third = ju.unlearn(second.model, second.data, Request.rows([3]), passing, throw=False)
    assert second.status == third.status == "target_not_reached"
    assert ju.unlearn(third.model, third.data, Request.rows([4]), ju.Retrain(train)).status == "ok"
