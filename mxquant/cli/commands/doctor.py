"""`mxquant doctor`: what is installed and what runs. The exit status is 1 if anything is wrong."""

import argparse
import importlib
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

import mxquant
from mxquant import backends, ops
from mxquant.formats import Format


def run(args: argparse.Namespace) -> int:
    print(f"mxquant {mxquant.__version__} in {Path(mxquant.__file__).parent}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"torch {torch.__version__} with {torch.get_num_threads()} threads")
    print(", ".join(f"{name} {_version(name)}" for name in ("torchao", "transformers", "safetensors")))
    problems = [*_check_cpu(), *_check_tensor(), *_check_cuda()]
    print("\n".join(f"Problem: {problem}" for problem in problems) or "All is well.")
    return 1 if problems else 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "is not installed"


def _check_cpu() -> Iterator[str]:
    """Print each CPU backend's state, and yield the problems."""
    available, problem = backends.cpu_backends()
    if problem:
        yield f"{problem}. {backends.CPU_ADVICE}"
    elif cause := backends.abi.build_failure("cpu"):
        print(f"CPU library: it lacks only kernels that this machine would not use{cause}")
    chosen = None
    try:
        chosen = backends.cpu_backend_name()
    except ValueError as bad_choice:
        yield str(bad_choice)
    for name, backend in available.items():
        with backends.use(backend):
            fault = _known_answer_fault("cpu")
        print(f"CPU backend {name}{' (in use)' if name == chosen else ''}: {fault or 'known answers are right'}")
        if fault:
            yield f"CPU backend {name}: {fault}"


def _check_tensor() -> Iterator[str]:
    try:
        importlib.import_module("mxquant.quantize")
    except Exception as error:
        yield f"MXTensor cannot be imported, so check that torchao matches torch: {type(error).__name__}: {error}"


def _check_cuda() -> Iterator[str]:
    print(*backends.cuda.describe(), sep="\n")
    for index in range(torch.cuda.device_count()):
        fault = _known_answer_fault(f"cuda:{index}") or backends.cuda.fallbacks.get(index)
        print(f"cuda:{index}: {fault or 'known answers are right'}")
        if fault:
            yield f"cuda:{index}: {fault}"


def _known_answer_fault(device: str) -> str | None:
    """Cast, decode and multiply one MXFP4 block that holds a tie, a negative zero and the largest code."""
    try:
        block = torch.tensor([[0.5, 1, -1.5, 6, 2.5, -0.0] + [0] * 26], device=device)
        packed = ops.cast(block, Format())
        answers = {
            "cast": (packed.qdata[0].tolist() + packed.scale[0].tolist(), [0x21, 0x7B, 0x84] + [0] * 13 + [127]),
            "dequantize": (ops.dequantize(packed, torch.float32)[0].tolist(), [0.5, 1, -1.5, 6, 2] + [0] * 27),
            "linear": (ops.linear(torch.arange(32.0, device=device), packed).round(decimals=2).tolist(), [24.0]),
        }
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return next((f"{op} gave {got}, not {right}" for op, (got, right) in answers.items() if got != right), None)
