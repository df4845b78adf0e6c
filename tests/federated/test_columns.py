import numpy as np
import pytest

import jaxunlearn as ju
from tests.federated.federations import COLUMNS, TABLE_RECIPE, TABLE_ROWS, table
from tests.networks import bits

DATA, REVERSED = table(COLUMNS, clients=np.arange(TABLE_ROWS) % 3), table(COLUMNS[::-1])


@pytest.fixture(scope="module")
def model():
    return ju.federated.train(TABLE_RECIPE, DATA, rounds=3)


def update(model, data):
    return bits(ju.federated.client_update(model, data, TABLE_RECIPE, client="a").weights)


def test_a_client_may_hold_its_columns_in_any_order(model):
    assert update(model, REVERSED) == update(model, DATA) != update(model, ju.Dataset(REVERSED.x, REVERSED.y))
    right = np.bincount(DATA.y, model.predict(DATA) == DATA.y)
    assert right.sum() > 0.8 * TABLE_ROWS
    np.testing.assert_array_equal(ju.federated.client_statistics(model, REVERSED).correct, right)


def test_a_client_that_lacks_a_column_is_told_which(model):
    with pytest.raises(ju.InputError, match="lacks columns 'rent'"):
        update(model, table(COLUMNS[:3]))
    with pytest.raises(ju.InputError, match="lacks columns 'rent'"):
        ju.federated.client_statistics(model, table(COLUMNS[:3]))


def test_a_client_does_not_train_on_a_revoked_column_that_it_still_holds(model):
    revoked = ju.unlearn(model, DATA, ju.Request.features([0]), ju.federated.Retrain()).model
    zeroed = ju.Dataset(DATA.x * np.float32([0, 1, 1, 1]), DATA.y)
    assert update(revoked, REVERSED) == update(revoked, zeroed)
