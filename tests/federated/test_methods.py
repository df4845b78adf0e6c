import dataclasses
from functools import cache
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.federated import ClassPruning, Pooled
from jaxunlearn.federated.model import record_of
from jaxunlearn.federated.weights import weights_of, with_weights
from tests.federated.federations import (
    DATA,
    HIDING,
    HOLDOUT,
    ONE,
    RECIPE,
    VALIDATION,
    accuracy,
    assert_silent,
    trained,
    unlearned,
)
from tests.networks import bits, images, plain_mlp


@pytest.mark.parametrize(("classes", "validation"), [([1], VALIDATION), ([0, 1], VALIDATION[VALIDATION.y != 1])])
def test_pruning_and_a_reset_silence_the_classes(classes, validation):
    before, others = bits(trained()), np.setdiff1d(range(4), classes)
    result = ju.unlearn(trained(), DATA, ju.Request.classes(classes), HIDING, validation=validation)
    assert (result.status, result.guarantee.kind) == ("unchecked", "empirical")
    assert max(accuracy(result.model, [label], DATA) for label in classes) <= 0.01
    assert accuracy(result.model, classes) <= 0.01
    assert accuracy(result.model, others) >= accuracy(trained(), others) - 0.02
    assert_silent(result.model)
    assert bits(trained()) == before


def test_with_one_class_left_nothing_teaches_a_model_to_avoid_the_others_and_the_request_fails():
    with pytest.raises(ju.ForgettingError, match=r"missed its target.*ju\.federated\.Retrain") as caught:
        ju.unlearn(trained(), DATA, ju.Request.classes([0, 1, 2]), ClassPruning(ratio=0, rounds=2))
    assert max(accuracy(caught.value.result.model, [label], DATA) for label in range(3)) > 0.01


def test_the_default_keeps_nothing_of_the_old_weights():
    other = ju.federated.train(RECIPE, DATA, rounds=8, clients_per_round=3, seed=1)
    result = unlearned()
    assert (result.status, result.guarantee.kind, result.model.pruned) == ("ok", "exact", {})
    assert bits(result.model) == bits(ju.unlearn(other, DATA, ONE).model)
    assert accuracy(result.model, [1]) <= 0.01 < 0.9 < accuracy(result.model, [0, 2, 3])


def test_the_paper_alone_says_when_it_is_not_enough_and_a_reset_is_never_ok():
    with pytest.raises(ju.ForgettingError) as caught:
        ju.unlearn(trained(), DATA, ONE, ClassPruning(ratio=0.05, rounds=2))
    paper = caught.value.result
    assert accuracy(paper.model, [1]) > 0.1
    assert (paper.status, paper.diagnostics["rounds"]) == ("target_not_reached", 2)
    reset = ju.unlearn(trained(), DATA, ONE, ClassPruning(ratio=0.05, rounds=2, reset_output=True))
    assert accuracy(reset.model, [1]) == 0
    assert (reset.status, reset.diagnostics["edits_output_layer"]) == ("unchecked", True)
    assert "hides a class" in repr(reset)
    report = ju.audit.evaluate(trained(), reset, DATA, ONE, holdout=HOLDOUT, internals=False)
    assert any("output layer" in note for note in report.notes)


def test_a_class_that_fine_tuning_only_holds_down_is_not_ok():
    """Adam at this rate silences the class in a round, and may move the output layer alone."""
    only_head = optax.partition(
        {True: optax.adam(0.2), False: optax.set_to_zero()},
        lambda params: jax.tree.map_with_path(lambda path, _: "head" in str(path), params),
    )
    method = ClassPruning(optimizer=only_head, ratio=0, reset_output=False)
    result = ju.unlearn(trained(), DATA, ONE, method)
    assert accuracy(result.model, [1], DATA) <= 0.01 < 0.9 < accuracy(result.model, [0, 2, 3])
    assert result.status == "unchecked"
    assert "may relearn them" in repr(result)
    assert bits(result.model.params["second"]) == bits(trained().params["second"])
    assert record_of(result.model).recipe is RECIPE


@cache
def uneven():
    """Class 0 has 3,000 rows, and class 3 has 6."""
    x, y = images(13_000, noise=0.5)
    rows = np.concatenate([np.flatnonzero(y == label)[:count] for label, count in enumerate((3000, 200, 200, 6))])
    data = ju.federated.partition(ju.Dataset(x[rows], y[rows]), clients=3)
    model = ju.federated.train(RECIPE, data, rounds=4)
    assert accuracy(model, [3], data) == 1
    return model, data


def test_a_class_of_6_rows_is_judged_apart_from_one_of_3000():
    model, data = uneven()
    result = ju.unlearn(model, data, ju.Request.classes([0, 3]), HIDING)
    assert (result.status, accuracy(result.model, [3], data)) == ("unchecked", 0)
    assert accuracy(result.model, [0], data) <= 0.01

    def biased(label, change):
        bias = weights_of(model)["params/head/bias"] + change * (np.arange(4) == label)
        return with_weights(model, {"params/head/bias": bias})

    # The original is silent on the large class already, and the others do not mind the small one.
    idle = ClassPruning(ratio=0.05, rounds=0)
    result = ju.unlearn(biased(0, -100), data, ju.Request.classes([0, 3]), idle, throw=False)
    assert accuracy(result.model, [0, 3], data) < 0.01 < 0.5 < accuracy(result.model, [3], data)
    assert result.status == "target_not_reached"


def test_a_class_of_6_rows_that_should_stay_is_not_lost_among_the_others():
    model, data = uneven()
    for method, status in ((None, "ok"), (HIDING, "unchecked")):
        result = ju.unlearn(model, data, ONE, method)
        assert result.status == status
        assert accuracy(result.model, [3], data) >= 5 / 6


def test_a_recipe_of_another_network_is_refused():
    with pytest.raises(ju.InputError, match="builds another network"):
        ju.unlearn(trained(), DATA, ONE, ju.federated.Restart(dataclasses.replace(RECIPE, build=plain_mlp)))


def test_the_clients_are_asked_if_the_validation_rows_lack_a_class():
    result = ju.unlearn(trained(), DATA, ONE, HIDING, validation=VALIDATION[VALIDATION.y == 3])
    assert result.diagnostics["measured_on"] == "clients"


def test_the_random_control_prunes_as_many_channels_as_the_search_finds_for_tf_idf():
    methods = (ClassPruning(rounds=0, channels=channels) for channels in ("tf_idf", "random"))
    chosen, drawn = (ju.unlearn(trained(), DATA, ONE, method, throw=False).model.pruned for method in methods)
    assert chosen != drawn
    assert sum(map(len, chosen.values())) == sum(map(len, drawn.values())) > 1


def test_statuses_of_the_controls():
    def status(**settings):
        return ju.unlearn(trained(), DATA, ONE, ClassPruning(**settings), throw=False).status

    assert status(ratio=0.9, rounds=0) == "utility_lost"
    assert status(ratio=0, rounds=0, reset_output=False) == "target_not_reached"
    # With no round, the running statistics still hold the class.
    assert status(ratio=0, rounds=0, reset_output=True) == "unchecked"


def test_statistics_that_were_not_renewed_are_named():
    """Channel u alone speaks for class u, so pruning it passes every other check."""

    def forward(params, state, x, *, key, train):
        return jax.nn.relu(jax.lax.conv(x, params["filters"], (1, 1), "SAME")).mean((2, 3)) @ params["head"], state

    def result(state):
        params = {"filters": np.eye(3, dtype="f")[..., None, None], "head": np.eye(3, dtype="f")}
        model = ju.Model.from_fn(forward, params, state=state)
        return ju.unlearn(model, data, ONE, ClassPruning(RECIPE, ratio=0.3, rounds=0, reset_output=False))

    y = np.arange(90) % 3
    data = ju.Dataset(np.eye(3, dtype="f")[y, :, None, None], y, clients=y)
    assert "stale_statistics" not in result({}).diagnostics
    for state in ({"batch_stats": {"mean": np.ones(3, "f")}}, {"mean": np.ones(3, "f")}):
        stale = result(state)
        assert (stale.status, len(stale.diagnostics["stale_statistics"])) == ("unchecked", 1)


def test_fine_tuning_reads_no_forgotten_row_and_keeps_no_statistic_of_them():
    def tuned(model, data):
        method = ClassPruning(ratio=0, rounds=1, reset_output=True)
        return bits(ju.unlearn(model, data, ONE, method, validation=VALIDATION).model)

    shifted = ju.Dataset(
        DATA.x + 100 * (DATA.y == 1)[:, None, None, None].astype("f"), DATA.y, clients=DATA.clients, partial=True
    )
    tainted = trained().replace(state=jax.tree.map(lambda leaf: leaf + 100, trained().state))
    assert tuned(tainted, shifted) == tuned(trained(), DATA)


def test_clients_that_drop_out_or_hold_one_class():
    data = ju.federated.partition(DATA, clients=12, bias=1)
    result = ju.unlearn(
        trained(), data, ONE, ClassPruning(reset_output=True, dropout=0.4, clients_per_round=12), throw=False
    )
    assert result.diagnostics["missing"] > 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.model))
    assert accuracy(result.model, [1]) <= 0.01
    assert (result.status == "unchecked") == (result.diagnostics["accuracy_drop"] <= 0.02)
    with pytest.raises(ju.SolverError, match="No client sent"):
        ju.unlearn(trained(), data, ONE, ClassPruning(dropout=0.9999))


def test_bytes_are_the_model_both_ways_for_each_client_of_each_round():
    result = unlearned(ju.federated.Retrain())
    size = 4 * sum(leaf.size for leaf in jax.tree.leaves(trained()))
    assert (result.diagnostics["rounds"], result.diagnostics["bytes"]) == (8, 8 * 3 * 2 * size)
    assert bits(result.model) == bits(ju.federated.train(RECIPE, DATA[DATA.y != 1], rounds=8, clients_per_round=3))
    assert result.guarantee.kind == "exact"


def test_a_second_request_after_a_reload_keeps_the_first(tmp_path):
    first = unlearned(HIDING)
    ju.save(first.model, tmp_path)
    second = ju.unlearn(ju.load(tmp_path, recipe=RECIPE), first.data, ju.Request.classes([0]), HIDING)
    assert second.status == "unchecked"
    assert accuracy(second.model, [0, 1]) <= 0.01
    assert all(set(old) <= set(second.model.pruned[layer]) for layer, old in first.model.pruned.items())
    assert_silent(second.model)
    with pytest.raises(ju.InputError, match="does not know its recipe"):
        ju.unlearn(ju.load(tmp_path, like=RECIPE.build(jax.random.key(0))), first.data, ju.Request.classes([3]))


def test_a_stored_model_of_format_1_opens():
    model = ju.load(Path(__file__).parent / "format_1", recipe=RECIPE)
    assert_silent(model)
    assert model.guarantee.kind == "empirical"
    assert accuracy(model, [1]) <= 0.01 < 0.9 < accuracy(model, [0, 2, 3])


@pytest.mark.parametrize("method", [ju.deep.Finetune(), ju.Retrain(RECIPE)])
def test_rows_are_never_pooled_unasked(method):
    with pytest.raises(ju.UnsupportedError, match=r"ju\.federated\.Retrain\(\).*Pooled"):
        ju.unlearn(trained(), DATA, ju.Request.rows([3]), method)


def test_other_requests_and_networks_name_a_method_that_serves():
    mixed = ju.Request.combine([ONE, ju.Request.rows(DATA.ids[DATA.y == 0][:1])])
    with pytest.raises(ju.UnsupportedError, match="whole classes"):
        ju.unlearn(trained(), DATA, mixed, ClassPruning())
    mlp = ju.federated.train(dataclasses.replace(RECIPE, build=plain_mlp, optimizer=optax.sgd(0.1)), DATA, rounds=2)
    with pytest.raises(ju.UnsupportedError, match=r"needs a convolution.*ju\.federated\.Retrain"):
        ju.unlearn(mlp, DATA, ONE, ClassPruning())
    assert accuracy(ju.unlearn(mlp, DATA, ONE, ju.federated.Retrain()).model, [1]) == 0


def test_pooling_keeps_the_mask_and_reads_only_the_participants():
    @dataclasses.dataclass
    class Spy:
        needs = frozenset({"retain"})

        def check(self, model, change):
            assert type(model) is ju.Model

        def apply(self, model, change, context):
            self.holders = np.unique(change.after.clients)
            return ju.Outcome(model.replace(params=jax.tree.map(lambda leaf: leaf + 1e-3, model.params)), status="ok")

    first, spy = unlearned(HIDING), Spy()
    second = ju.unlearn(first.model, first.data, ju.Request.classes([2]), Pooled(spy, clients=2))
    assert (len(spy.holders), second.status) == (2, "unchecked")
    assert_silent(second.model)


def test_fisher_forgetting_on_the_participants():
    result = ju.unlearn(trained(), DATA, ONE, Pooled(ju.deep.FisherNoise(), clients=3), validation=VALIDATION)
    assert isinstance(result.model, ju.federated.FederatedModel)
    assert accuracy(result.model, [1]) <= 0.02 < 0.9 < accuracy(result.model, [0, 2, 3])
