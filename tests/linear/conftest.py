import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On matrices this small, the threads of BLAS and OpenMP only spin."""
    with threadpool_limits(1):
        yield
