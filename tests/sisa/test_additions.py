"""New rows, alone and among other requests."""

import tempfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jaxunlearn as ju
from tests.networks import bits, images
from tests.sisa.recipes import PEOPLE, RECIPE, afresh, drawn_request, fit, same, shuffled, table
from tests.sisa.test_own_loop import descended, trainer


def new_rows(ids, subjects=None, seed=5):
    x, y = images(len(ids), seed=seed)
    return ju.Dataset(x.reshape(len(ids), 36), y, ids=ids, subjects=subjects)


def drawn_addition(data, draw):
    """Its ids and subjects may be new, or those of rows that were deleted. Its subjects may also be present."""
    free = sorted(set(range(110)) - set(data.ids.tolist()) | {1000 + data.ids.max()})
    ids = draw(st.lists(st.sampled_from(free), min_size=1, max_size=5, unique=True))
    subjects = None if data.subjects is None else [f"p{draw(st.integers(30, 49))}" for _ in ids]
    return ju.Request.additions(new_rows(ids, subjects, draw(st.integers(0, 99))))


def owners(data):
    return set((data.ids if data.subjects is None else data.subjects).tolist())


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("code", [RECIPE, trainer], ids=["recipe", "loop"])
@settings(max_examples=4, derandomize=True)
@given(st.data(), st.booleans())
def test_any_mix_of_requests_equals_a_fresh_fit_on_the_same_rows_and_layout(code, on_disk, draws, people):
    data, late, draw = table(subjects=PEOPLE if people else None), set(), draws.draw
    options = {"shards": 3, "slices": 2 if code is RECIPE else 1}
    with tempfile.TemporaryDirectory() as folder:
        ensemble = ju.sisa.fit(code, data, checkpoints=folder if on_disk else None, **options)
        for kind in draw(st.permutations(["add", "other", "both"])):
            request = drawn_request(data, draw) if kind == "other" else drawn_addition(data, draw)
            if kind == "both":
                request = ju.Request.combine([request, ju.Request.rows(data.ids[:2])])
            method = ju.sisa.Replay(late=draw(st.booleans()))
            result = ju.unlearn(ensemble, data, request, method)
            late = (late & owners(result.data)) | (owners(result.data) - owners(data) if method.late else set())
            ensemble, data = ju.load(folder, recipe=code) if on_disk else result.model, result.data
    assert (result.status, result.guarantee.kind, result.guarantee.tolerance) == ("ok", "exact", 0)
    options |= {"late": sorted(late)} if late and code is RECIPE else {}
    assert same(ensemble, ju.sisa.fit(code, shuffled(data), **options))


def test_a_new_row_trains_only_the_stages_that_a_fresh_fit_would_show_it_to():
    ensemble, seen = fit(data := table()), set()
    for number in range(200, 208):
        (shard,), (place,) = ensemble.placement(rows := new_rows([number]))
        result = ju.unlearn(ensemble, data, ju.Request.additions(rows))
        assert (result.diagnostics["shards"], result.diagnostics["stages"]) == ([shard], 3 - place)
        assert bits(result.model.member(shard)) != bits(ensemble.member(shard))
        seen.add(place)
    assert seen == {0, 1, 2}


def test_late_rows_cost_one_stage_a_shard_and_the_direct_check_knows_their_layout():
    ensemble, request = fit(data := table()), ju.Request.additions(rows := new_rows(range(200, 240)))
    plain, late = (ju.unlearn(ensemble, data, request, ju.sisa.Replay(late=each)) for each in (False, True))
    assert (plain.diagnostics["stages"], late.diagnostics["stages"]) == (12, 4)
    assert same(late.model, afresh(late.data, late=rows.ids))
    found = [ensemble.verify(each, request.resolve(data), None).holds for each in (plain.model, late.model, ensemble)]
    assert found == [True, True, False]


def test_an_empty_shard_joins_the_vote_with_its_first_row():
    data = table()
    alone = fit(data).placement(data)[0] == 1
    result = ju.unlearn(fit(data[~alone]), data[~alone], ju.Request.additions(data[alone]))
    assert same(result.model, fit(data))


def test_an_addition_whose_data_was_lost_is_sent_again(tmp_path):
    data, request = table(), ju.Request.additions(new_rows([200, 201]))
    first = ju.unlearn(fit(data, checkpoints=tmp_path), data, request)
    with pytest.raises(ju.InputError, match="not trained on this data"):
        ju.unlearn(ju.load(tmp_path, recipe=RECIPE), data, ju.Request.rows([0]))
    again = ju.unlearn(ju.load(tmp_path, recipe=RECIPE), data, request)
    assert same(again.model, first.model)
    assert (again.diagnostics["steps"], again.data.fingerprint) == (0, first.data.fingerprint)


def test_rows_that_the_network_or_the_trainer_would_not_learn_are_refused(tmp_path):
    ensemble = fit(data := table(), checkpoints=tmp_path)
    with pytest.raises(ju.InputError, match="labels 0 to 3"):
        ju.unlearn(ensemble, data, ju.Request.additions(ju.Dataset(np.ones((1, 36)), [4], ids=[200])))
    assert same(ju.load(tmp_path, recipe=RECIPE), ensemble)

    def outside_labels(rows, seed):
        weights = descended(ju.Dataset(rows.x, data.y[rows.ids % 103]), seed)
        return trainer(rows, seed).replace(params=weights)

    with pytest.raises(ju.UnsupportedError, match="would not learn the added rows"):
        ju.unlearn(ju.sisa.fit(outside_labels, data, shards=2), data, ju.Request.additions(new_rows([200])))
