import contextlib
import gc
import importlib
import os
import shutil

import cuda_host
import emulated
import pytest
import torch

from mxquant import backends


def pytest_configure(config):
    gc.set_threshold(100_000)  # At the default of 700, collections take a tenth of the run.
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Beside other workers, a thread for each core would spend most of its time waiting for the others.
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for the programs that tests start


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # These start the compiler, or vLLM.
        if {"host_kernels", "vllm"} & {*item.fixturenames} or cuda_host.NAME in item.name:
            item.add_marker(pytest.mark.processes)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*backends.cpu_backends()[0], *cuda_host.BACKENDS, *emulated.BACKENDS])
def backend(request, missing):
    """Runs a test once on each path. Make its tensors on the `device` fixture."""
    if request.param == "cuda":
        # Not forced, so that tensors find the kernels as users' do, and those on the CPU keep their own.
        chosen = backends.select(torch.empty(0, device="cuda"))
        if chosen is backends.REFERENCE:
            missing("the CUDA kernels are not in use; `mxquant doctor` says why")
        yield chosen
        return
    if request.param == cuda_host.NAME:
        chosen = request.getfixturevalue("host_kernels")
    elif request.param == emulated.NAME:
        if not (shutil.which(emulated.COMPILER) and shutil.which(emulated.EMULATOR)):
            missing(f"the NEON kernels need {emulated.COMPILER} and {emulated.EMULATOR} to run here")
        chosen = emulated.backend()
    else:
        chosen = backends.cpu_backends()[0][request.param]
    with backends.use(chosen):
        yield chosen
    if request.param == cuda_host.NAME:
        cuda_host.state().fault = 0  # A fault would otherwise fail every later test too.


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend.name == "cuda" else "cpu")


@pytest.fixture(scope="session")
def host_kernels(missing):
    """The CUDA kernels, built for the CPU."""
    if not shutil.which(cuda_host.COMPILER):
        missing(f"the host build of the CUDA kernels needs {cuda_host.COMPILER}")
    return cuda_host.backend()


@pytest.fixture(scope="session")
def missing():
    """Call it with the reason when an outside oracle or tool is absent: CI fails, and other machines skip."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def oracle(missing):
    """Imports an outside package by name."""

    def load(name):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            missing(f"{name} is not usable: {error}")

    return load


@pytest.fixture(scope="session")
def vllm(missing):
    """vLLM's loader, in a process of its own. tests/hf/servers.py has its methods."""
    if not os.environ.get("VLLM_PACKAGES"):
        missing("VLLM_PACKAGES must name the folder that `pip install --no-deps -r .ci/vllm.txt --target` has filled")
    with contextlib.closing(importlib.import_module("servers").VLLM(os.environ["VLLM_PACKAGES"])) as server:
        yield server


@pytest.fixture(scope="session")
def hf(oracle):
    return oracle("mxquant.hf")
