"""The CUDA kernels: loaded when a CUDA tensor first meets an op, and checked on each device before they are trusted."""

import functools
import os
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from mxquant import _torch_private
from mxquant.backends import abi, gpu, self_check
from mxquant.backends.gpu import GpuKernels

_ADVICE = (
    "To get the kernels, which need compute capability 7.5 or later, put an nvcc that your driver supports on PATH and "
    "reinstall mxquant from its source with MXQUANT_CUDA=ON set; `mxquant doctor` shows the result."
)
_REPORT = "Please report this with the output of `mxquant doctor`"

# The value of MXQUANT_BACKEND that keeps GPUs to the simplest kernels. It leaves the CPU alone.
BASIC = "basic"

_LOADING_BYTES = 64 << 20

# The backend of each device that has been used. None stands for the reference.
_chosen: dict[int, GpuKernels | None] = {}
# What each device that failed a self-check uses instead, and why.
fallbacks: dict[int, str] = {}


def _stream_and_device(x: Tensor) -> tuple[int, int]:
    index = x.get_device()
    return _torch_private.raw_cuda_stream(index), index


@functools.cache
def _library() -> GpuKernels | str:
    """The kernels, or why there are none."""
    try:
        return GpuKernels("cuda", abi.load(abi.find("cuda")), _stream_and_device)
    except OSError as error:
        return f"{error}{abi.build_failure('cuda')}"


def _gpu_name(index: int) -> str:
    return f"{torch.cuda.get_device_name(index)} (cuda:{index})"


def _check_memory(index: int) -> None:
    """The driver loads a kernel at its first launch, outside torch's memory, and may not retry one that did not fit."""
    if torch.cuda.mem_get_info(index)[0] < _LOADING_BYTES:
        torch.cuda.empty_cache()
        if (free := torch.cuda.mem_get_info(index)[0]) < _LOADING_BYTES:
            raise torch.OutOfMemoryError(
                f"{_gpu_name(index)} is out of memory: it has {free >> 20} MiB free, and mxquant needs "
                f"{_LOADING_BYTES >> 20} MiB to load its kernels. Free some memory and try again."
            )


def _probe(kernels: GpuKernels, index: int) -> int:
    """0 if device `index` can run the kernels. Raises if it is full or has faulted, which says nothing about them."""
    status = kernels.library.mxq_probe(abi.Context(None, None, index))
    if status == gpu.OUT_OF_MEMORY or status in gpu.FATAL_ERRORS:
        kernels.check(status)
    return status


def _kernels_for(index: int) -> GpuKernels | str:
    """The kernels if device `index` can run them, or else why not."""
    kernels = _library()
    if isinstance(kernels, str):
        return kernels
    if os.environ.get("MXQUANT_BACKEND") == BASIC:
        kernels = kernels.basic()
    if status := _probe(kernels, index):
        return f"{_gpu_name(index)} cannot run them: {kernels.library.mxq_error(status).decode()}"
    return kernels


def _reference_wanted() -> bool:
    # ROCm's tensors say that they are on CUDA too.
    return torch.version.hip is not None or os.environ.get("MXQUANT_BACKEND") == "reference"


def _fault(check: Callable[[GpuKernels, torch.device], str | None], kernels: GpuKernels, index: int) -> str | None:
    """What a self-check finds wrong. A launch that fails counts, unless the GPU is full or can run nothing more."""
    try:
        return check(kernels, torch.device("cuda", index))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # Outside its own allocator, torch reports a full GPU in CUDA's or cuBLAS's words.
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        _probe(kernels, index)
        return str(error)


def _checked(kernels: GpuKernels, index: int) -> GpuKernels | None:
    """All the kernels if they pass the self-check, or else the basic ones if those do, or else None."""
    failed = f"mxquant's CUDA kernels failed their self-check on {_gpu_name(index)}"
    capability = torch.cuda.get_device_capability(index)

    def warn(fault: str, instead: str) -> None:
        fallbacks[index] = f"{fault}, so this GPU uses {instead} at a lower speed"
        warnings.warn(f"{failed}: {fallbacks[index]}. {_REPORT}.", RuntimeWarning, stacklevel=1)

    if (fault := _fault(self_check.first_fault, kernels, index)) is None:
        if not kernels.all_kernels or capability < (8, 9):  # FP8 tensor cores came with Ada.
            return kernels
        if (fault := _fault(self_check.float8_fault, kernels.with_float8_matmul(), index)) is None:
            return kernels.with_float8_matmul()
        warn(fault, "16-bit products for float8 activations")
        return kernels
    basic_fault = _fault(self_check.first_fault, kernels.basic(), index) if kernels.all_kernels else fault
    # sm_75 has code of its own, which is less tested, so a failure there is no reason to stop.
    if basic_fault and capability >= (8, 0):
        raise RuntimeError(f"{failed}: {basic_fault}. {_REPORT}; MXQUANT_BACKEND=reference avoids the kernels.")
    warn(basic_fault or fault, "plain torch" if basic_fault else "the basic kernels")
    return None if basic_fault else kernels.basic()


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"mxquant has no CUDA kernels here, so CUDA tensors use plain torch, which is far slower: {reason}. {_ADVICE}",
        RuntimeWarning,
        stacklevel=1,
    )


def select(index: int) -> GpuKernels | None:
    """The kernels for CUDA device `index`, or None if it is left to the reference."""
    if index in _chosen:
        return _chosen[index]
    kernels = None if _reference_wanted() else _kernels_for(index)
    if isinstance(kernels, str):
        _warn_once(kernels)
        kernels = None
    elif kernels is not None:
        with torch.cuda.device(index):
            if torch.cuda.is_current_stream_capturing():
                return kernels.basic()  # Nothing runs during a capture, so the check is left to a later call.
        _check_memory(index)
        kernels = _checked(kernels, index)
    _chosen[index] = kernels
    return kernels


def _describe_device(index: int) -> str:
    title = "{}, compute capability {}.{}".format(_gpu_name(index), *torch.cuda.get_device_capability(index))
    if _reference_wanted():
        return f"{title}: plain torch ({'ROCm' if torch.version.hip else 'MXQUANT_BACKEND=reference'})"
    try:
        if isinstance(reason := _kernels_for(index), str):
            return f"{title}: plain torch, since {reason}. {_ADVICE}"
        kernels = select(index)
    except RuntimeError as error:
        return f"{title}: FAILED: {error}"
    if kernels is None or index in fallbacks:
        return f"{title}: FAILED: {fallbacks[index]}"
    in_use = "CUDA kernels" if kernels.all_kernels else f"basic CUDA kernels (MXQUANT_BACKEND={BASIC})"
    return f"{title}: {in_use}{' and FP8 matmul' if kernels.float8_matmul else ''}, self-check passed"


def describe() -> list[str]:
    """Lines for `mxquant doctor`: the library, and what each GPU uses."""
    kernels = _library()
    library = f"not loaded: {kernels}" if isinstance(kernels, str) else kernels.library._name
    devices = [_describe_device(index) for index in range(torch.cuda.device_count())]
    return [f"CUDA library: {library}", *(devices or ["torch sees no CUDA device"])]
