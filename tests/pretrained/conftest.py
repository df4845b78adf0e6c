import pytest

import jaxunlearn as ju
from benchmarks.random_encoder import write_text_encoder
from tests.pretrained.tiny_text import write_sentence_files


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    """A tiny BERT in the form of all-MiniLM-L6-v2. Copy it before changing it."""
    return write_sentence_files(write_text_encoder(tmp_path_factory.mktemp("text")))


@pytest.fixture(scope="session")
def text_encoder(text_folder):
    return ju.pretrained.load(text_folder)
