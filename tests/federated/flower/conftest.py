import os
from importlib.util import find_spec

import pytest

if not find_spec("flwr") and os.environ.get("JAXUNLEARN_REQUIRE_PEERS") != "1":
    collect_ignore_glob = ["test_*.py"]

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")


@pytest.fixture
def folder(tmp_path):
    """With the keys of the clients a, b and c."""
    from jaxunlearn.federated import flower

    flower.make_keys(tmp_path / "keys", ["a", "b", "c"])
    return tmp_path / "keys"
