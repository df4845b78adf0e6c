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
