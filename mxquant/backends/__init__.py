"""Which code runs an op: the kernels for the tensor's device, or the reference."""

import contextlib
import ctypes
import functools
import itertools
import os
import warnings
from collections.abc import Iterator

from torch import Tensor

from mxquant import _torch_private, reference
from mxquant.backends import abi, cuda
from mxquant.backends.cpu import CpuKernels
from mxquant.backends.gpu import GpuKernels
from mxquant.formats import check_choice


class Reference:
    """The reference, with the methods that every backend has."""

    name = "reference"
    cast = staticmethod(reference.cast)
    dequantize = staticmethod(reference.dequantize)

    @staticmethod
    def linear(*args: object) -> bool:
        return False


Backend = CpuKernels | GpuKernels | Reference
REFERENCE = Reference()

# pip would otherwise install its cached build again.
CPU_ADVICE = (
    "Install a wheel of mxquant, or get a recent GCC or Clang and repeat the `pip install` with "
    "--force-reinstall --no-deps --no-cache-dir."
)

_forced: Backend | None = None


def _torch_parallel_for() -> int | None:
    # A library's handle also finds the symbols of its dependencies, libtorch_cpu among them.
    function = getattr(ctypes.CDLL(_torch_private.extension_file), "torch_parallel_for", None)
    if function is None:
        warnings.warn("this torch does not export torch_parallel_for, so mxquant uses one thread", stacklevel=1)
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def _cpu_kernels(library: ctypes.CDLL) -> dict[str, CpuKernels]:
    """A backend for each instruction set of the library that this machine can run, fastest first."""
    parallel_for = _torch_parallel_for()

    def kernels(index: int, name: str) -> CpuKernels:
        context = abi.Context(parallel_for, None, index)
        return CpuKernels(name, library, lambda _: context)

    names = [name.decode() for name in itertools.takewhile(bool, map(library.mxq_isa_name, itertools.count()))]
    return {name: kernels(index, name) for index, name in enumerate(names)}


@functools.cache
def cpu_backends() -> tuple[dict[str, Backend], str | None]:
    """The CPU backends, fastest first, and a message if this machine could run a faster one than those."""
    try:
        library = abi.load(abi.find("cpu"))
    except OSError as error:
        problem = f"the CPU kernels did not load, so ops run on plain torch, which is far slower: {error}"
        return {REFERENCE.name: REFERENCE}, problem + abi.build_failure("cpu")
    backends: dict[str, Backend] = {**_cpu_kernels(library), REFERENCE.name: REFERENCE}
    if missing := library.mxq_missing_isa():
        problem = f"the {missing.decode()} kernels are missing, so ops run on the slower {next(iter(backends))} backend"
        return backends, problem + abi.build_failure("cpu")
    return backends, None


def cpu_backend_name() -> str:
    """The backend that MXQUANT_BACKEND asks for, or else the fastest. Raises ValueError for an unknown name."""
    backends, name = cpu_backends()[0], os.environ.get("MXQUANT_BACKEND")
    if name:
        check_choice("MXQUANT_BACKEND", name, [*backends, cuda.BASIC])
    return name if name in backends else next(iter(backends))


@functools.cache
def default_cpu_backend() -> Backend:
    backends, problem = cpu_backends()
    if problem and os.environ.get("MXQUANT_BACKEND") not in backends:
        message = f"mxquant: {problem}. {CPU_ADVICE} `mxquant doctor` shows the result."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return backends[cpu_backend_name()]


def select_cpu() -> Backend:
    return _forced or default_cpu_backend()


def select(x: Tensor) -> Backend:
    if _forced is not None:
        return _forced
    if x.is_cpu:
        return default_cpu_backend()
    if x.is_cuda:
        return cuda.select(x.get_device()) or REFERENCE
    return REFERENCE


@contextlib.contextmanager
def use(backend: Backend) -> Iterator[None]:
    """Run every op of this process on `backend`, for tests and benchmarks."""
    global _forced
    previous, _forced = _forced, backend
    try:
        yield
    finally:
        _forced = previous
