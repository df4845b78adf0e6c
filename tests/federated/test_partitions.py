import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxunlearn as ju

LABELS = np.arange(5000) % 10
DATA = ju.Dataset(np.arange(5000.0)[:, None], LABELS)


def shares(data):
    counts = np.zeros((data.clients.max() + 1, 10))
    np.add.at(counts, (data.clients, data.y), 1)
    return counts / counts.sum(axis=1, keepdims=True)


@given(
    rows=st.integers(1, 200),
    share=st.floats(0, 1),
    classes=st.integers(1, 12),
    kind=st.sampled_from([{}, {"dirichlet": 0.01}, {"dirichlet": 5.0}, {"bias": 0.3}, {"bias": 1}]),
)
def test_every_row_has_a_client_and_every_client_a_row(rows, share, classes, kind):
    data, clients = ju.Dataset(np.zeros((rows + 3, 1)), np.arange(rows + 3) % classes)[3:], 1 + int(share * (rows - 1))
    dealt = ju.federated.partition(data, clients=clients, **kind)
    assert np.array_equal(np.unique(dealt.clients), np.arange(clients))
    assert np.array_equal(dealt.ids, data.ids)
    assert data.clients is None


@pytest.mark.parametrize("bias", [0.1, 0.5, 0.9, 1.0])
def test_bias_is_the_share_of_the_favourite_class(bias):
    found = shares(ju.federated.partition(DATA, clients=20, bias=bias))
    expected = np.where(np.arange(20)[:, None] % 10 == np.arange(10), bias, (1 - bias) / 9)
    assert np.abs(found - expected).max() < 0.02


def test_a_smaller_concentration_is_more_uneven():
    kinds = [{}, {"dirichlet": 1.0}, {"dirichlet": 0.05}]
    even, mild, strong = (shares(ju.federated.partition(DATA, clients=20, **kind)).max(axis=1).mean() for kind in kinds)
    assert even < 0.16 < mild < 0.4 < strong


def test_clients_follow_their_rows_through_a_request_and_a_save(tmp_path):
    data = ju.federated.partition(DATA, clients=7, seed=3)
    ju.save(ju.Request.classes([4]).resolve(data).after, tmp_path)
    assert np.array_equal(ju.load(tmp_path).clients, data.clients[LABELS != 4])
    assert not np.array_equal(ju.federated.partition(DATA, clients=7, seed=4).clients, data.clients)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients": 5001}, "fewer clients"),
        ({"clients": 0}, "clients must be"),
        ({"clients": 2, "bias": 50}, "at most 1"),
        ({"clients": 2, "dirichlet": 0}, "dirichlet must be"),
        ({"clients": 2, "bias": 0.5, "dirichlet": 1}, "one of them"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ju.InputError, match=message):
        ju.federated.partition(DATA, **options)
