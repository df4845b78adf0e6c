import shutil

import pytest

import jaxunlearn as ju
from tests.store.tables import customers, fit


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A store that has served two requests. Copy it before changing it."""
    store = fit(tmp_path_factory.mktemp("stores") / "served", customers())
    store.forget(subjects=["C-1"], request_id="first")
    store.forget(ids=["010"], request_id="second")
    return store


@pytest.fixture
def store(served, tmp_path):
    return ju.store.Store(shutil.copytree(served.folder, tmp_path / "store"))
