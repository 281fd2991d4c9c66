import pytest

from mxquant.backends import CpuKernels


@pytest.fixture
def kernels(backend):
    """Each backend that runs programs."""
    if not isinstance(backend, CpuKernels):
        pytest.skip("this backend has no decoder kernels")
