import pytest

from benchmarks.random_decoder import write_model
from jaxunlearn.lm.files import load, save
from tests.lm.training import LENGTH


def write_chat_model(folder):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    return write_model(folder, ["global"], context=64)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Copy it before changing it."""
    return write_model(tmp_path_factory.mktemp("tiny"), ["global", "local"], context=64)


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load(tiny_folder)


@pytest.fixture(scope="session")
def shallow_folder(tmp_path_factory):
    """For the tests that train, since one layer compiles in half the time."""
    model = load(write_model(tmp_path_factory.mktemp("written"), ["global"], context=LENGTH))
    # With its settings as `save` writes them, it shares its programs with every model that is saved from it.
    save(model, folder := tmp_path_factory.mktemp("shallow"))
    return folder


@pytest.fixture(scope="session")
def shallow(shallow_folder):
    return load(shallow_folder)
