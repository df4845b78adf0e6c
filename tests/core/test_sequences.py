"""Sequences of mixed requests, against a list of rows that is edited in the obvious way."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju
from tests.core.forms import in_form, matrix

WIDTH = 3
# Few values, so that copies, zero columns and unchanged corrections all come up.
INPUTS = st.tuples(*[st.sampled_from([0.0, 1.0, -2.5])] * WIDTH)
LABELS = st.sampled_from(["a", "bb", "cccc"])


class Row(NamedTuple):
    id: int
    x: tuple
    y: str
    subject: int
    weight: float


def build(form, rows):
    x = np.array([row.x for row in rows]).reshape(-1, WIDTH)
    ids, _, y, subjects, weights = ([row[field] for row in rows] for field in range(5))
    return ju.Dataset(in_form(form, x), y, ids=ids, subjects=subjects, weights=weights)


def listing(data):
    columns = data.ids.tolist(), map(tuple, matrix(data).tolist()), data.y.tolist(), data.subjects, data.weights
    return [Row(*fields) for fields in zip(*columns, strict=True)]


def draw_plan(draw, rows):
    ids = st.sampled_from([row.id for row in rows])
    choices = {
        "rows": st.lists(ids, min_size=1, max_size=3),
        "subjects": st.lists(st.sampled_from([row.subject for row in rows]), min_size=1, max_size=1),
        "classes": st.lists(st.sampled_from([row.y for row in rows]), min_size=1, max_size=1),
        "features": st.lists(st.integers(0, WIDTH - 1), min_size=1, max_size=2),
        "x": st.dictionaries(ids, INPUTS, min_size=1, max_size=3),
        "y": st.dictionaries(ids, LABELS, min_size=1, max_size=3),
    }
    kinds = draw(st.lists(st.sampled_from(list(choices)), min_size=1, max_size=3, unique=True))
    return {kind: draw(choices[kind]) for kind in kinds}


def as_request(form, kind, values):
    if kind == "x":
        x = np.array(list(values.values()))
        return ju.Request.corrections(list(values), x=in_form("array" if form in ("source", "records") else form, x))
    if kind == "y":
        return ju.Request.corrections(list(values), y=list(values.values()))
    return getattr(ju.Request, kind)(
        [f"c{each}" for each in values] if (kind, form) == ("features", "dict") else values
    )


def oracle(rows, plan, revoked):
    expected, named = {"forget": [], "replacement": [], "retain": [], "after": []}, []
    for row in rows:
        x = tuple(0.0 if at in revoked else value for at, value in enumerate(plan.get("x", {}).get(row.id, row.x)))
        new = row._replace(x=x, y=plan.get("y", {}).get(row.id, row.y))
        deleted = row.id in plan.get("rows", ()) or row.subject in plan.get("subjects", ())
        deleted = deleted or bool({row.y, new.y} & set(plan.get("classes", ())))
        if deleted or row.id in plan.get("x", ()) or row.id in plan.get("y", ()):
            named.append(row)
        touched = row in named or new != row
        expected["forget" if touched else "retain"].append(row)
        if not deleted:
            expected["after"].append(new)
            expected["replacement"] += [new] * touched
    contents = {(row.x, row.y) for row in named}
    return expected, [row.id for row in rows if row not in named and (row.x, row.y) in contents]


@pytest.mark.parametrize("form", ["array", "csr_matrix", "csc_array", "dict", "source", "records"])
@given(choices=st.data())
def test_requests_agree_with_a_list_of_rows(form, choices):
    draw = choices.draw
    ids = draw(st.lists(st.integers(-99, 99), min_size=6, max_size=14, unique=True))
    fields = st.tuples(INPUTS, LABELS, st.integers(0, 5), st.sampled_from([1.0, 0.0, 2.0]))
    rows = [Row(each, *draw(fields)) for each in ids]
    data, revoked = build(form, rows), set()
    if draw(st.booleans()):
        data, rows = data[:0:-1], rows[:0:-1]
    for _ in range(5):
        plan = draw_plan(draw, rows)
        request = ju.Request.combine(as_request(form, *item) for item in plan.items())
        expected, copies = oracle(rows, plan, revoked | set(plan.get("features", ())))
        if not expected["forget"]:
            with pytest.raises(ju.RequestError, match="matches nothing"):
                request.resolve(data)
            continue
        change = request.resolve(data)
        for name, wanted in expected.items():
            part = getattr(change, name)
            # Only `after` promises an order.
            assert listing(part) == wanted if name == "after" else sorted(listing(part)) == sorted(wanted)
            assert part.fingerprint == build(form, wanted).fingerprint
        assert sorted(change.copies) == sorted(copies)
        assert listing(data) == rows
        data, rows, revoked = change.after, expected["after"], revoked | set(plan.get("features", ()))
        assert len(data.revoked) == len(revoked)
        if not rows:
            break
