"""The CUDA sources built for the CPU over a shim, on demand. Builds are cached under build/ by their content."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from mxquant.backends import abi
from mxquant.backends.gpu import GpuKernels

SHIM = Path(__file__).resolve().parent
ROOT = SHIM.parents[1]
KERNELS = ROOT / "kernels"
CACHE = ROOT / "build" / "cuda-host"

NAME = "cuda-host"
# The values of the `backend` fixture that run the CUDA sources.
BACKENDS = [NAME, *([pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else [])]
# The shim's fibers need GCC's __builtin_longjmp, which clang lacks on some targets.
COMPILER = "g++"
# For code that runs only once. It compiles about five times as fast without optimization and forced inlining.
_QUICK_BUILD = ("-Og", "-D__forceinline__=inline")
SANITIZE = (*_QUICK_BUILD, "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fcf-protection=none",
    "-pthread",
)
_WARNINGS = ("-Wall", "-Wno-unknown-pragmas", "-Wno-psabi")


class State(ctypes.Structure):
    """ShimState of shim.cpp."""

    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in ("operations", "on_target", "widest_product", "bank_phases", "bank_conflicts")
        ),
        ("stream", ctypes.c_void_p),
        *(
            (name, ctypes.c_int32)
            for name in ("device", "next_error", "skip", "edge_blocks", "processors", "fault", "architecture")
        ),
    )


def _text_with_includes(source):
    text = source.read_text()
    included = (source.parent / name for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE))
    return text + "".join(_text_with_includes(path) for path in included if path.exists())


def _make(stem, suffix, content, arguments):
    """Run the compiler unless its result is cached. Other processes wait for the first, and never see half a file."""
    target = CACHE / f"{stem}-{hashlib.sha256(content.encode()).hexdigest()[:16]}{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            partial = Path(f"{target}.partial")
            done = subprocess.run([COMPILER, *map(str, arguments), "-o", partial], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"the host build of the CUDA kernels failed:\n{done.stderr}")
            partial.replace(target)
    return target


def _compile(source, flags):
    text = _text_with_includes(source)
    if source.suffix == ".cu" and text != _text_with_includes(KERNELS / "cuda" / source.name):
        flags = (*flags, *_QUICK_BUILD)  # A test has planted a fault in this file.
    content = f"{flags}{(SHIM / 'cuda_runtime.h').read_text()}{text}"
    return _make(source.stem, ".o", content, [*flags, *_WARNINGS, "-I", SHIM, "-x", "c++", "-c", source])


def build(folder=KERNELS, flags=("-O2",), main=None):
    """The library made from `folder`/cuda or, given the source file of a `main`, that program linked with them."""
    sources = [*sorted((folder / "cuda").glob("*.cu")), SHIM / "shim.cpp", *([main] if main else [])]
    flags = (*_FLAGS, *flags)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda source: _compile(source, flags), sources))
    content = str([path.name for path in objects])
    if main:
        return _make(main.stem, "", content, [*flags, *objects])
    return _make("libmxquant_cuda_host", ".so", content, [*flags, "-shared", *objects])


@functools.cache
def backend(folder=KERNELS):
    """The host build as a backend for CPU tensors."""
    return GpuKernels(NAME, abi.load(build(folder)), lambda _: (None, 0))


def state():
    return State.in_dll(backend().library, "shim_state")
