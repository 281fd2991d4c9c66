"""Choosing, checking and describing the CUDA kernels. The host build plays the library, and stubs play torch.cuda."""

import contextlib
import subprocess
import sys
import types
import unittest.mock
import warnings

import cuda_host
import pytest
import torch

from mxquant import _torch_private, backends
from mxquant.backends import abi, cuda, self_check
from mxquant.backends.gpu import GpuKernels
from mxquant.cli.commands import doctor


def on_gpu(index):
    return types.SimpleNamespace(is_cpu=False, is_cuda=True, get_device=lambda: index)


@pytest.fixture
def machine(host_kernels, monkeypatch):
    """Two GPUs. The self-check runs for real, on CPU tensors."""
    machine = types.SimpleNamespace(capturing=False, checked=[], capability=(8, 0), free=1 << 30)
    real_check, real_float8_check = self_check.first_fault, self_check.float8_fault

    def first_fault(kernels, device):
        machine.checked.append(str(device))
        return real_check(host_kernels if kernels.all_kernels else host_kernels.basic(), torch.device("cpu"))

    def float8_fault(kernels, device):
        return real_float8_check(host_kernels.with_float8_matmul(), torch.device("cpu"))

    monkeypatch.setattr(self_check, "float8_fault", float8_fault)
    monkeypatch.delenv("MXQUANT_BACKEND", raising=False)
    monkeypatch.setattr(abi, "find", lambda _: host_kernels.library._name)
    monkeypatch.setattr(self_check, "first_fault", first_fault)
    monkeypatch.setattr(self_check, "CASES", self_check.CASES[1:2])
    monkeypatch.setattr(cuda, "fallbacks", {})
    monkeypatch.setattr(cuda, "_chosen", {})
    monkeypatch.setattr(_torch_private, "raw_cuda_stream", lambda index: 0x100 + index)
    for name, stub in {
        "device": contextlib.nullcontext,
        "device_count": lambda: 2,
        "mem_get_info": lambda _: (machine.free, 1 << 34),
        "get_device_name": lambda index: f"Model {index}",
        "get_device_capability": lambda _: machine.capability,
        "is_current_stream_capturing": lambda: machine.capturing,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    cuda._library.cache_clear()
    cuda._warn_once.cache_clear()
    yield machine
    cuda_host.state().fault = 0
    cuda._library.cache_clear()


@pytest.mark.processes
def test_importing_and_using_the_cpu_touch_no_cuda():
    script = (
        "import torch, mxquant.ops, mxquant.backends.cuda as cuda;"
        "mxquant.ops.cast(torch.ones(32), mxquant.formats.Format());"
        "print(cuda._library.cache_info().misses, torch.cuda.is_initialized(),"
        "      'libmxquant_cuda' in open('/proc/self/maps').read())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=cuda_host.ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "False", "False"], done.stderr


def test_each_device_is_checked_once(machine):
    assert {backends.select(on_gpu(index)).name for index in (1, 0, 1, 0)} == {"cuda"}
    assert machine.checked == ["cuda:1", "cuda:0"]


def test_calls_name_the_tensors_device_and_its_current_stream(machine):
    context = backends.select(on_gpu(0)).context(on_gpu(1))
    assert (context.stream, context.target, context.all_kernels) == (0x101, 1, 1)


def test_the_check_waits_until_a_capture_is_over(machine):
    machine.capturing = True
    assert not backends.select(on_gpu(0)).all_kernels
    assert machine.checked == []
    machine.capturing = False
    assert backends.select(on_gpu(0)).all_kernels
    assert machine.checked == ["cuda:0"]


def spoil(monkeypatch, op, basic_too):
    right = getattr(GpuKernels, op)

    def wrong(kernels, *args):
        fused = right(kernels, *args)
        if basic_too or kernels.all_kernels:
            (args[1].qdata if op == "cast" else args[-1])[0].add_(9)
        return fused

    monkeypatch.setattr(GpuKernels, op, wrong)


@pytest.mark.parametrize("op", ["cast", "dequantize", "linear"])
def test_a_wrong_answer_of_the_basic_kernels_raises_every_time_and_names_the_gpu(machine, monkeypatch, op):
    spoil(monkeypatch, op, basic_too=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"self-check on Model 1 \(cuda:1\): {op} is wrong for fp4_e2m1"):
            backends.select(on_gpu(1))
    assert "FAILED" in cuda.describe()[2]


@pytest.mark.parametrize("op", ["cast", "dequantize", "linear", "stack_linear"])
def test_a_wrong_answer_of_the_others_falls_back_on_the_basic_kernels(machine, monkeypatch, op):
    spoil(monkeypatch, op, basic_too=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(RuntimeWarning, match=r"Model 0 \(cuda:0\): .* is wrong .* uses the basic kernels") as caught:
        assert [backends.select(on_gpu(0)).context(on_gpu(0)).all_kernels for _ in range(2)] == [0, 0]
    assert len(caught) == 1 and "FAILED" in cuda.describe()[1]
    monkeypatch.setattr(doctor, "_known_answer_fault", lambda device: None)
    assert list(doctor._check_cuda()) == [f"cuda:0: {cuda.fallbacks[0]}"]


def test_a_launch_that_fails_falls_back_too(machine):
    cuda_host.state().next_error, cuda_host.state().skip = 9, 3
    with pytest.warns(RuntimeWarning, match="invalid configuration argument, so this GPU uses the basic kernels"):
        assert not backends.select(on_gpu(0)).all_kernels


@pytest.mark.parametrize("skip", [0, 3], ids=["probe", "self-check"])
def test_a_full_gpu_is_checked_again(machine, skip):
    cuda_host.state().next_error, cuda_host.state().skip = 2, skip
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            backends.select(on_gpu(0))
        assert backends.select(on_gpu(0)).all_kernels


def test_no_kernel_is_loaded_into_a_gpu_that_is_nearly_full(machine, monkeypatch):
    machine.free = 3 << 20
    with pytest.raises(torch.OutOfMemoryError, match="3 MiB free"):
        backends.select(on_gpu(0))
    assert machine.checked == []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(machine, "free", 1 << 30))
    assert backends.select(on_gpu(0)).all_kernels


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"])
def test_so_is_one_that_torch_finds_full(machine, monkeypatch, text):
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match=text):
        patch.setattr(GpuKernels, "cast", unittest.mock.Mock(side_effect=RuntimeError(text)))
        backends.select(on_gpu(0))
    assert backends.select(on_gpu(0)).all_kernels and not cuda.fallbacks


@pytest.mark.parametrize("skip", [0, 3], ids=["before first use", "in the self-check"])
@pytest.mark.parametrize("error", [700, 716])
def test_a_fault_says_to_restart_and_nothing_falls_back(machine, error, skip):
    cuda_host.state().next_error, cuda_host.state().skip = error, skip
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(RuntimeError, match="restart with MXQUANT_BACKEND=basic"):
                backends.select(on_gpu(0))
    assert len(machine.checked) <= 1 and not cuda.fallbacks
    assert "FAILED" in cuda.describe()[1] and "MXQUANT_BACKEND=basic" in cuda.describe()[1]


def test_the_basic_setting_launches_no_other_kernel_and_leaves_the_cpu_alone(machine, host_kernels, monkeypatch):
    fastest = backends.cpu_backend_name()
    monkeypatch.setenv("MXQUANT_BACKEND", "basic")
    spoil(monkeypatch, "cast", basic_too=False)
    machine.capability = (9, 0)
    kernels = backends.select(on_gpu(0))
    assert not kernels.context(on_gpu(0)).all_kernels and not kernels.float8_matmul and not cuda.fallbacks
    assert cuda.describe()[1].endswith("basic CUDA kernels (MXQUANT_BACKEND=basic), self-check passed")
    assert backends.cpu_backend_name() == fastest and not list(doctor._check_cpu())


@pytest.mark.parametrize(("capability", "expected"), [((8, 6), False), ((8, 9), True), ((9, 0), True)])
def test_fp8_matmul_is_used_from_ada_on(machine, capability, expected):
    machine.capability = capability
    assert backends.select(on_gpu(0)).float8_matmul == expected == ("FP8 matmul" in cuda.describe()[1])


@pytest.mark.parametrize("effect", [None, RuntimeError("not supported here")], ids=["wrong", "raises"])
def test_a_failing_fp8_matmul_costs_only_itself(machine, monkeypatch, effect):
    machine.capability = (9, 0)
    monkeypatch.setattr(_torch_private, "scaled_mm", unittest.mock.Mock(side_effect=effect))
    with pytest.warns(RuntimeWarning, match="uses 16-bit products for float8 activations"):
        kernels = backends.select(on_gpu(0))
    assert kernels.all_kernels and not kernels.float8_matmul


def test_sm_75_falls_back_on_plain_torch(machine, monkeypatch):
    machine.capability = (7, 5)
    spoil(monkeypatch, "cast", basic_too=True)
    with pytest.warns(RuntimeWarning, match="cast is wrong .* uses plain torch"):
        assert backends.select(on_gpu(0)) is backends.REFERENCE


def test_without_the_library_there_is_one_warning(machine, monkeypatch):
    def find(name):
        raise OSError(f"libmxquant_{name}.so was not found")

    monkeypatch.setattr(abi, "find", find)
    monkeypatch.setattr(abi, "build_failure", lambda _: "")  # This machine's install may have left a report.
    with pytest.warns(RuntimeWarning, match="libmxquant_cuda.so was not found.*nvcc.*MXQUANT_CUDA=ON") as caught:
        assert {backends.select(on_gpu(index)) for index in (0, 1, 0)} == {backends.REFERENCE}
    assert len(caught) == 1
    assert cuda.describe()[0] == "CUDA library: not loaded: libmxquant_cuda.so was not found"


def test_the_cause_of_a_failed_build_is_shown(machine, monkeypatch, tmp_path):
    (report := tmp_path / "mxquant" / "cuda_not_built.txt").parent.mkdir()
    report.write_bytes(b"nvcc failed to build them\nits output, in any encoding: \xff")
    monkeypatch.setattr(abi, "_PACKAGE", tmp_path / "mxquant")
    monkeypatch.setattr(abi, "find", lambda _: tmp_path / "absent.so")
    with pytest.warns(RuntimeWarning, match="the install reported: nvcc failed to build them; see"):
        backends.select(on_gpu(0))
    assert cuda.describe()[0].endswith(f"nvcc failed to build them; see {report})")


def test_a_gpu_that_cannot_run_the_kernels_falls_back_alone(machine):
    cuda_host.state().next_error = 209
    with pytest.warns(RuntimeWarning, match=r"Model 0 \(cuda:0\) cannot run them: no kernel image"):
        assert backends.select(on_gpu(0)) is backends.REFERENCE
    assert backends.select(on_gpu(1)).name == "cuda"


@pytest.mark.parametrize("reason", ["ROCm", "MXQUANT_BACKEND=reference"])
def test_the_reference_by_choice_needs_no_warning(machine, monkeypatch, reason):
    if reason == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setenv(*reason.split("="))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backends.select(on_gpu(0)) is backends.REFERENCE
    assert cuda.describe()[1].endswith(f"plain torch ({reason})")


def test_describe(machine, host_kernels, monkeypatch):
    assert cuda.describe() == [
        f"CUDA library: {host_kernels.library._name}",
        "Model 0 (cuda:0), compute capability 8.0: CUDA kernels, self-check passed",
        "Model 1 (cuda:1), compute capability 8.0: CUDA kernels, self-check passed",
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cuda.describe()[1:] == ["torch sees no CUDA device"]
