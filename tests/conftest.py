import gc
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from benchmarks.peers import mend_torchvision

# Most of the suite's time is compilation. Subprocesses inherit the cache through the environment.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).resolve().parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=1000, deadline=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled program holds memory mappings, and past Linux's 65,530 the compiler crashes the process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real data sets, which are not part of the repository."""
    name = os.environ.get("JAXUNLEARN_DATA")
    if not name:
        pytest.skip("needs real data: set JAXUNLEARN_DATA to the folder that holds it")
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        pytest.fail(f"JAXUNLEARN_DATA is {name!r}, which is not a folder")
    return folder


@pytest.fixture(scope="session")
def peer():
    """Imports a library to compare with. Where peers are required, its absence is a failure and not a skip."""

    def imported(name):
        if not (find_spec("torch") and find_spec(name)):
            stop = pytest.fail if os.environ.get("JAXUNLEARN_REQUIRE_PEERS") or os.environ.get("CI") else pytest.skip
            stop(f"needs PyTorch and {name}: run `make peers`")
        mend_torchvision()
        return import_module(name)

    return imported


@pytest.fixture(scope="session")
def transformers(peer):
    return peer("transformers")
