import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Most of the suite's time is compilation. Subprocesses inherit the cache through the environment.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).resolve().parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=1000, deadline=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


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
