import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.experiment.config.data import Table
from jaxunlearn.experiment.config.split import Named

pytest.importorskip("pyarrow")


@pytest.fixture
def load(tmp_path):
    lines = ["loan,city,paid", *(f"{at},{'Köln' if at % 3 else 'Bonn'},{at % 2}" for at in range(1, 41))]
    (tmp_path / "t.csv").write_text("\n".join(lines), encoding="cp1252")

    def load(ids=(), **keys):
        table = Table(**{"kind": "table", "path": "t.csv", "target": "paid", "encoding": "cp1252"} | keys)
        return table.load(tmp_path, Named(ids), 0)

    return load


@pytest.mark.parametrize("drop", [[], ["loan"]])
def test_an_id_that_could_be_a_position_is_refused(drop, load):
    with pytest.raises(ju.InputError, match="could be positions, from 0, or values of the column 'loan'"):
        load([7], drop=drop)
    split = load([7], id="loan")
    assert (7 in split.training.ids, split.encoder.categories) == (True, {"city": ("Bonn", "Köln")})


@pytest.mark.parametrize("keys", [{}, {"id": "loan"}])
def test_an_id_is_no_target(keys, load):
    with pytest.raises(ju.InputError, match=r"as an id would|cannot also be the id"):
        load(target="loan", **keys)


def test_dates_are_inputs_in_the_order_that_is_set(load, tmp_path):
    lines = ["opened,paid", *(f"{at % 12 + 1}/{12 - at % 12}/2021,{at % 2}" for at in range(40))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(ju.InputError, match="date_order"):
        load()
    for order, sign in (("mdy", 1), ("dmy", -1)):
        training = load(date_order=order).training
        assert sign * np.corrcoef(training.ids % 12, training.x[:, 0])[0, 1] > 0.99
