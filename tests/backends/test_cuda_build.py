"""The real library: nvcc builds it for every architecture, and its machine code keeps to the budget."""

import contextlib
import dataclasses
import os
import re
import runpy
import shutil
import subprocess
import types

import cuda_host
import pytest
import torch
from filelock import FileLock

from mxquant.backends import abi
from mxquant.backends.native import Kernels
from mxquant.formats import Format, Packed

pytestmark = pytest.mark.slow

sass = types.SimpleNamespace(**runpy.run_path(str(cuda_host.ROOT / "benchmarks" / "sass.py")))


DEFAULT_ARCHITECTURES = ({"75", "80", "90"}, {"90"})


def architectures(library):
    """Those that it has machine code for, and those that it has PTX for."""
    listings = (sass.run_tool("cuobjdump", f"--list-{kind}", library) for kind in ("elf", "ptx"))
    return tuple(set(re.findall(r"sm_(\d+)", listing)) for listing in listings)


@pytest.fixture(scope="module")
def configure(missing):
    if not shutil.which("cmake"):
        missing("cmake is not on PATH")

    def run(folder, *defines, source=cuda_host.KERNELS, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in ("MXQUANT_CUDA", "CUDAARCHS")}
        command = ["cmake", "-S", source, "-B", folder, *defines]
        return subprocess.run(command, env={**inherited, **variables}, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def library(configure, missing):
    if not shutil.which("nvcc"):
        missing("nvcc is not on PATH")
    with contextlib.suppress(OSError):  # A build takes minutes, and the install has usually done it.
        if architectures(installed := abi.find("cuda")) == DEFAULT_ARCHITECTURES:
            return installed
    folder = cuda_host.ROOT / "build" / "cuda-all"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        done = configure(folder, MXQUANT_CUDA="ON")
        assert done.returncode == 0, done.stderr
        subprocess.run(["cmake", "--build", folder, "-t", "mxquant_cuda", "-j", str(os.cpu_count())], check=True)
    return folder / "cuda" / "libmxquant_cuda.so"


@pytest.fixture(scope="module", params=sass.ARCHITECTURES)
def kernels(request, library, missing):
    try:
        return sass.read_kernels(library, request.param)
    except FileNotFoundError as error:
        missing(str(error))


def test_it_holds_every_architecture_and_ptx(library, kernels):
    machine_code, ptx = architectures(library)
    assert (machine_code - {"100", "120"}, ptx) == DEFAULT_ARCHITECTURES  # A Blackwell machine adds its own.


def test_the_machine_code_keeps_to_its_budget(kernels):
    assert sass.review(kernels)[1] == []


def renamed(old, new):
    return lambda code: [dataclasses.replace(step, opcode=step.opcode.replace(old, new)) for step in code]


def tripled(code):
    moved = [dataclasses.replace(step, target=step.target and 3 * step.target) for step in code]
    return [part for step in moved for part in (sass.Instruction("FADD"), sass.Instruction("FADD"), step)]


@pytest.mark.parametrize(
    ("change", "complaint", "least"),
    [
        (tripled, "over the budget", len(sass.BUDGETS) - 1),
        (renamed(".128", ".64"), "128-bit", len(sass.BUDGETS)),
        (renamed("HMMA", "HFMA2"), "tensor-core", 12),
        (renamed("EXIT", "ACQBULK"), "before the wait", 12),
        (renamed("EXIT", "STL"), "spills", len(sass.BUDGETS)),
    ],
)
def test_the_review_can_fail(kernels, change, complaint, least):
    faults = sass.review([dataclasses.replace(kernel, code=change(kernel.code)) for kernel in kernels])[1]
    assert sum(complaint in fault for fault in faults) >= least


def test_the_longest_path_takes_the_longer_branch_and_a_loop_once():
    step = sass.Instruction
    code = [
        step("BRA", True, 3),
        step("A"),
        step("BRA", False, 6),
        step("B"),
        step("C"),
        step("BRA", True, 3),
        step("EXIT"),
    ]
    kernel = sass.Kernel("", code, 0, 0)
    assert kernel.loops() == [range(3, 6)] and kernel.longest_path(range(7)) == ["BRA", "B", "C", "BRA", "EXIT"]


def test_no_float_operation_flushes_subnormals(library, kernels):
    ptx = sass.run_tool("cuobjdump", "--dump-ptx", library)
    assert "div.rn.f32" in ptx
    # nvcc marks an operation .rn when it must not be fused with another.
    assert not re.search(r"\.ftz|\.approx|div\.full|\b(add|sub|mul)\.f32", ptx)


def test_it_exports_the_interface_alone_and_needs_no_cuda_library(library):
    def read(*command):
        return subprocess.run([*command, library], capture_output=True, text=True, check=True).stdout

    exported = read("nm", "--dynamic", "--defined-only", "--format=just-symbols").split()
    assert {"mxq_cast", "mxq_dequantize", "mxq_linear", "mxq_probe"} <= set(exported)
    assert all(name.startswith("mxq_") for name in exported), exported
    assert not re.search(r"NEEDED.*(cuda|torch)", read("objdump", "--private-headers"))


def test_a_device_that_does_not_exist_is_an_exception(library):
    context = abi.Context(None, None, 10_000)
    kernels = Kernels("cuda", abi.load(library), lambda _: context)
    assert kernels.library.mxq_probe(context) < 0
    with pytest.raises(RuntimeError, match=r"cuda kernels failed: .*(driver|device)"):
        kernels.cast(torch.ones(32), Packed.empty((32,), Format(), "cpu"))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"CUDAARCHS": "all"}, {"75", "80", "90", "100", "120"}), ({"CUDAARCHS": "70-real;75;120"}, {"75", "120"})],
)
def test_architectures_survive_a_second_configure(configure, library, tmp_path, variables, expected):
    for _ in range(2):
        assert configure(tmp_path, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", **variables).returncode == 0
        assert set(re.findall(r"sm_(\d+)", (tmp_path / "compile_commands.json").read_text())) == expected


@pytest.mark.parametrize(
    ("defines", "variables", "status", "message"),
    [
        ([], {"MXQUANT_CUDA": "off"}, 0, ""),
        (["-DMXQUANT_CUDA=OFF"], {"MXQUANT_CUDA": "ON"}, 0, ""),
        ([], {"CUDACXX": "/bin/false"}, 0, "no working nvcc"),
        ([], {"CUDACXX": "/bin/false", "MXQUANT_CUDA": "ON"}, 1, "no working nvcc"),
        (["-DMXQUANT_CUDA=maybe"], {}, 1, "use ON, OFF or AUTO"),
    ],
)
def test_the_switch(configure, tmp_path, defines, variables, status, message):
    done = configure(tmp_path, *defines, **variables)
    assert done.returncode == status, done.stderr
    assert message in done.stdout + done.stderr
    assert not list(tmp_path.rglob("mxquant_cuda.dir"))


STUB_PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(stub LANGUAGES CXX)
add_library(mxquant_cpu MODULE cpu.cpp)
install(TARGETS mxquant_cpu LIBRARY DESTINATION mxquant)
add_subdirectory(cuda)
"""


@pytest.fixture
def install(configure, missing, tmp_path):
    """Runs pip's three CMake steps on the real CUDA rules with tiny sources. Returns the files, or None, and output."""
    if not shutil.which("nvcc"):
        missing("nvcc is not on PATH")
    source, build, prefix = tmp_path / "source", tmp_path / "a build", tmp_path / "prefix"
    (source / "cuda").mkdir(parents=True)
    shutil.copy(cuda_host.KERNELS / "cuda" / "CMakeLists.txt", source / "cuda")
    (source / "CMakeLists.txt").write_text(STUB_PROJECT)
    (source / "cpu.cpp").touch()

    def run(*defines, kernel="__global__ void kernel() {}", **variables):
        (source / "cuda" / "kernel.cu").write_text(
            f"#if __CUDA_ARCH__ && __CUDA_ARCH__ < 750\n#error\n#endif\n{kernel}"
        )
        done = configure(build, *defines, source=source, **variables)
        output = done.stdout + done.stderr
        for step in (["--build", build], ["--install", build, "--prefix", prefix, "--strip"]):
            if done.returncode == 0:
                done = subprocess.run(["cmake", *step], capture_output=True, text=True)
                output += done.stdout + done.stderr
        return None if done.returncode else {path.name: path for path in (prefix / "mxquant").iterdir()}, output

    return run


@pytest.mark.parametrize(
    ("defines", "options", "cause"),
    [
        ([], {"CUDAARCHS": "999"}, "compute_999"),
        ([], {"CUDAARCHS": "sm_90-typo"}, "CUDAARCHS=sm_90-typo is not supported; use native, or a list such as 80;90"),
        ([], {"CUDAHOSTCXX": "/bin/false"}, "host compiler"),
        (["-DCMAKE_CUDA_HOST_COMPILER=/bin/false"], {}, "host compiler"),
        (["-DCMAKE_CUDA_COMPILER=/bin/false"], {}, "no working nvcc"),
        (["-DCMAKE_CUDA_FLAGS=--no-such-flag"], {}, "no-such-flag"),
        ([], {"kernel": "int x = undeclared;", "CUDAARCHS": "80"}, "undeclared"),
    ],
)
def test_a_failed_cuda_build_leaves_the_cpu_library_and_the_cause_unless_required(install, defines, options, cause):
    files, output = install(*defines, **options)
    assert files and files.keys() == {"libmxquant_cpu.so", "cuda_not_built.txt"}, output
    assert cause in files["cuda_not_built.txt"].read_text() and "No CUDA kernels" in output
    files, output = install(*defines, **options, MXQUANT_CUDA="ON")
    assert files is None and cause.split()[0] in output


def pretend_gpus(folder, gpus, project):
    # CMake includes this file after project(), so the macro overrides what enable_language detects.
    (folder / "gpus.cmake").write_text(
        f'macro(enable_language)\n_enable_language(CUDA)\nset(CMAKE_CUDA_ARCHITECTURES_NATIVE "{gpus}")\nendmacro()'
    )
    return f"-DCMAKE_PROJECT_{project}_INCLUDE={folder / 'gpus.cmake'}"


def test_the_default_list_gains_this_machines_blackwell(configure, library, tmp_path):
    done = configure(
        tmp_path, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", pretend_gpus(tmp_path, "86-real;121-real", "mxquant")
    )
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"sm_(\d+)", (tmp_path / "compile_commands.json").read_text())) == {"75", "80", "90", "120"}


@pytest.mark.parametrize(("gpus", "warned"), [("No CUDA devices found.", True), ("70-real", True), ("61;86", False)])
def test_native_builds_whatever_gpus_there_are(install, tmp_path, gpus, warned):
    files, output = install(pretend_gpus(tmp_path, gpus, "stub"), CUDAARCHS="native")
    assert files and files.keys() == {"libmxquant_cpu.so", "libmxquant_cuda.so"}, output
    assert ("CUDAARCHS=native gives no GPU" in output) == warned
