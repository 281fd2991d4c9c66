import pytest


@pytest.fixture
def kernels(backend):
    """Each backend that runs programs."""
    if not getattr(backend, "runs_layers", False):
        pytest.skip("this backend has no decoder kernels")
