"""The launch code, seen from the shim, and proof that the host build catches faults."""

import ctypes
import itertools
import mmap
import re
import shutil
import subprocess
import threading

import cuda_host
import pytest
import torch
from helpers import assert_same_bits, assert_same_packed, by_reference

from mxquant import ops, reference
from mxquant.backends import abi, self_check
from mxquant.backends.gpu import GpuKernels
from mxquant.formats import SCALE_RULES, Format, Packed

NVFP4 = Format("fp4_e2m1", 16, "e4m3", "nearest")
# Each way into the library, as a format, an op and the inputs of a row; and the launches and memsets that it queues.
CALLS = {
    "main cast": (Format(), "cast", 64, 1),
    "main dequantize": (Format(), "dequantize", 64, 1),
    "tiled cast": (Format("int8"), "cast", 64, 1),
    "tiled two-level cast": (NVFP4, "cast", 64, 4),
    "tiled dequantize": (NVFP4, "dequantize", 64, 1),
    "tensor-core product": (NVFP4, "linear", 64, 1),
    "rotated and split product": (Format(hadamard=True), "linear", 8192, 3),
    "tensor-core experts": (Format(), "stack_linear", 4096, 1),
    "cast": (Format("int8"), "cast", 60, 1),
    "two-level cast": (NVFP4, "cast", 60, 4),
    "dequantize": (NVFP4, "dequantize", 60, 1),
    "product": (NVFP4, "linear", 60, 1),
    "experts": (Format(), "stack_linear", 60, 1),
}


@pytest.fixture
def shim(host_kernels):
    def clear():
        ctypes.memset(ctypes.byref(cuda_host.state()), 0, ctypes.sizeof(cuda_host.State))

    clear()
    yield cuda_host.state()
    clear()


def call(kernels, name, stream=None, device=0):
    format, op, inputs, _ = CALLS[name]
    x = torch.randn(4, inputs).bfloat16()
    packed = by_reference(ops.cast, x, format)
    arguments = {
        "cast": (x, packed),
        "dequantize": (packed, x),
        "linear": (x, packed, None, None, x.new_empty(4, 4)),
        "stack_linear": (x, packed.map_rows(lambda part: part.view(2, 2, -1)), torch.tensor([1, 4]), x.new_empty(4, 2)),
    }
    getattr(GpuKernels(kernels.name, kernels.library, lambda _: (stream, device)), op)(*arguments[op])


@pytest.mark.parametrize("name", CALLS)
def test_work_goes_to_the_given_stream_and_device(host_kernels, shim, name):
    shim.stream, shim.device, afterwards = 0xBEEF0, 1, []

    def work():
        call(host_kernels, name, shim.stream, shim.device)
        afterwards.append(host_kernels.library.shim_current_device())

    work()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert shim.operations == shim.on_target == 2 * CALLS[name][-1]
    assert afterwards == [0, 0]


@pytest.mark.parametrize("name", CALLS)
def test_every_runtime_error_becomes_an_exception(host_kernels, shim, name):
    for skip in range(CALLS[name][-1]):
        shim.next_error, shim.skip, shim.operations = 209, skip, 0
        with pytest.raises(RuntimeError, match="cuda-host kernels failed: no kernel image"):
            call(host_kernels, name, device=1)
        assert shim.operations == skip + 1
        assert host_kernels.library.shim_current_device() == 0
        shim.next_error, shim.skip = 2, skip
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            call(host_kernels, name)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        call(host_kernels, name, device=2)


def multiply(kernels, rows, outputs, inputs, format, dtype=torch.bfloat16):
    """Whether a kernel takes this product of zeros."""
    weight = Packed(
        *(torch.zeros(outputs, size, dtype=torch.uint8) for size in format.widths(inputs)), None, format, inputs
    )
    x = torch.zeros(rows, inputs, dtype=dtype)
    return kernels.linear(x, weight, None, None, x.new_empty(rows, outputs))


@pytest.mark.parametrize("rows", [1, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("outputs", [1024, 4096, 6144])
def test_layers_of_ordinary_size_fill_a_gpu_in_one_wave(host_kernels, shim, outputs, rows):
    """An A100 has 108 multiprocessors, and an H100 132. Thread blocks that are twice as many would need two waves."""
    shim.edge_blocks = -1
    for shim.processors in (108, 132):
        shim.widest_product = 0
        assert multiply(host_kernels, rows, outputs, 4096, Format())
        assert min(outputs // 16 - 1, shim.processors // 2) < shim.widest_product <= shim.processors


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 9, 16, 17, 64])
def test_the_products_main_loop_has_no_bank_conflicts(host_kernels, shim, rows):
    for elem in ("fp4_e2m1", "fp6_e2m3", "fp8_e4m3"):
        assert multiply(host_kernels, rows, 16, 1024, Format(elem))
    assert shim.bank_phases > 500 and shim.bank_conflicts == 0


@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp6_e2m3", "fp8_e4m3"])
def test_products_fit_a_gpu_with_little_shared_memory(host_kernels, shim, elem):
    shim.architecture, shim.edge_blocks, shim.processors = 86, -1, 84
    for rows, outputs, inputs in itertools.product((1, 8, 9, 16, 17, 64), (16, 1024, 14336), (32, 4096)):
        shim.widest_product = 0
        assert multiply(host_kernels, rows, outputs, inputs, Format(elem)) and shim.widest_product


def test_sm_75_multiplies_in_the_general_kernel(host_kernels, shim):
    shim.architecture = 75
    assert [multiply(host_kernels, rows, 16, 64, Format(), torch.float16) for rows in (8, 9)] == [True, False]
    assert self_check.first_fault(host_kernels, torch.device("cpu")) is None and shim.widest_product == 0


def launched_kernels(kernels):
    kernels.library.shim_forget_kernels()
    assert self_check.first_fault(kernels, torch.device("cpu")) is None
    return kernels.library.shim_forget_kernels()


def test_the_self_check_launches_every_block_kernel(host_kernels, shim):
    symbols = subprocess.run(["nm", "--demangle", host_kernels.library._name], capture_output=True, text=True).stdout
    names = set(
        re.findall(r" [tT] (?:void )?(mxq::.*?\w+_kernel(?:<.*?>)?)\((?!anon)[^{}\n]*\)$", symbols, re.MULTILINE)
    )
    assert launched_kernels(host_kernels) == len([name for name in names if not re.search("probe|code_rows", name)])
    # The three of bfloat16 MXFP4, and the general cast, its two steps for tensor scales, dequantize and product.
    assert launched_kernels(host_kernels.basic()) == 8


def test_bad_arguments_launch_nothing(host_kernels, shim):
    library, context, x = host_kernels.library, abi.Context(), abi.Dense(None, 1, 32, 1, 0)
    good, bad, search = abi.Format(0, 32), abi.Format(0, 24), abi.Format(0, 32, 0, SCALE_RULES.index("search"))
    packed, broken, searched = (abi.Packed(ctypes.addressof(format)) for format in (good, bad, search))
    statuses = [
        library.mxq_cast(None, x, packed, abi.Rounding()),
        library.mxq_cast(context, x, broken, abi.Rounding()),
        library.mxq_cast(context, x, searched, abi.Rounding()),
        library.mxq_cast(context, x, packed, abi.Rounding(stochastic=1)),
        library.mxq_dequantize(context, packed, None),
        library.mxq_dequantize(context, packed, abi.Dense(None, 2**30, 2**30, 1, 0)),
        library.mxq_linear(context, packed, None, None, None, None, 1, 32, -1, 0),
        library.mxq_linear(context, packed, ctypes.addressof(bad), None, None, None, 1, 32, 1, 0),
        library.mxq_multiply(context, None),
        library.mxq_multiply(context, abi.Product(abi.Matrix(packed), rows=1, groups=0)),
        library.mxq_multiply(context, abi.Product(abi.Matrix(packed), rows=3, groups=2)),
        library.mxq_multiply(context, abi.Product(abi.Matrix(packed), rows=1, groups=1, workspace_bytes=16)),
        library.mxq_multiply(context, abi.Product(abi.Matrix(packed), rows=1, groups=1, tiling=(32, 0, 9, 1))),
        library.mxq_probe(None),
    ]
    assert {library.mxq_error(status) for status in statuses} == {b"invalid argument"}
    assert shim.operations == 0


def test_a_misaligned_access_is_a_fault_that_lasts(host_kernels, shim):
    x = torch.ones(65)
    packed = Packed.empty((64,), Format("int8"), "cpu")
    record = abi.Format(6, 32)
    out = abi.Packed(ctypes.addressof(record), packed.qdata.data_ptr(), packed.scale.data_ptr())
    status = host_kernels.library.mxq_cast(abi.Context(), abi.Dense(x.data_ptr() + 2, 1, 64, 1, 0), out, abi.Rounding())
    assert host_kernels.library.mxq_error(status) == b"misaligned address"
    for kernels, advice in ((host_kernels, "basic"), (host_kernels.basic(), "reference")):
        with pytest.raises(RuntimeError, match=f"misaligned address.*restart.*MXQUANT_BACKEND={advice}"):
            kernels.cast(x[1:], packed)
    shim.fault = 0  # as in a new process
    host_kernels.cast(x[1:], packed)
    assert packed.qdata.tolist() == [64] * 64


def sparse(shape, dtype):
    """Zeros that take up memory only where they are touched."""
    no_reserve = 0x4000
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    try:
        memory = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, flags)
    except OSError as error:
        pytest.skip(f"this system does not overcommit memory: {error}")
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["main", "tiled", "general"])
def test_indices_past_32_bits(host_kernels, shim, dtype):
    """2^37 values, so that even blocks and threads number more than 2^32. Only the ends of each grid run."""
    shim.edge_blocks, rows, length, seed = 2, 2**29 + 16, 256, torch.tensor(5)
    x, format = sparse((rows, length), dtype), Format()
    packed = Packed(*(sparse((rows, width), torch.uint8) for width in format.widths(length)), None, format, length)
    x[-16:] = torch.randn(16, length)
    expected = Packed.empty((16, length), format, "cpu")
    reference.cast(x[-16:], expected, True, seed, None, (rows - 16) * length)
    host_kernels.cast(x, packed, True, seed)
    assert_same_packed(packed.rows(slice(-16, None)), expected)

    host_kernels.dequantize(packed, x)
    assert_same_bits(x[-16:], by_reference(ops.dequantize, expected, dtype))

    picks, out = torch.eye(8, length, dtype=dtype), sparse((8, rows), dtype)
    host_kernels.linear(picks, packed, None, None, out)
    assert torch.equal(out[:, -16:], x[-16:, :8].T)


# The file, a line in it, the fault to put there, and how it must show.
FAULTS = {
    "index": ("cast.cu", "store_codes(at.block,", "store_codes(at.block / 2 * 2,", "cast is wrong"),
    "main index": ("mxfp4.cu", "sign_bits(values + 4 * i)", "sign_bits(values + 2 * i)", "cast is wrong"),
    "shuffle": ("cast.cu", "(amax, cast.x.blocking.lanes)", "(amax, cast.x.blocking.lanes / 2)", "cast is wrong"),
    "skipped shuffle": ("dequantize.cu", "  Run run;", "  if (!at.live) return;\n  Run run;", "the same shuffle"),
    "block barrier": ("linear.cu", "__syncthreads();", "", "linear is wrong"),
    "warp barrier": ("tiled_cast.cu", "__syncwarp();\n  const uint32_t warp_", "const uint32_t warp_", "cast is wrong"),
    "tiled scale": ("tiled_dequantize.cu", "scales[i / 16]", "scales[0]", "dequantize is wrong"),
    "expert": ("linear.cu", "(linear, tile.group,", "(linear, 0,", "experts' product is wrong"),
    "matrix lanes": ("product_kernel.cuh", "% 4 * 2 + i % 2;", "% 4 + i % 2 * 4;", "linear is wrong"),
    "early refill": ("product_stages.cuh", "lead = (plan.stages - 1) *", "lead = plan.stages *", "is wrong"),
    "unfinished copy": ("product_stages.cuh", "(plan.stages - 2)", "(plan.stages - 1)", "is wrong"),
    "rescaling": ("product_kernel.cuh", "tile[r % 2 * 2] *= ratio, ", "", "is wrong"),
    "early load": ("product_kernel.cuh", "if (p.groups.ends) wait_for_previous_kernel();", "", "must not"),
}
OVERRUNS = {
    "cast": ("tiled_cast.cu", "if (chunk + kWarp < end)", "if (chunk < end)"),
    "product": ("product_stages.cuh", "left > 0, count", "left >= 0, count"),
}


def planted(folder, file, line, fault):
    shutil.copytree(cuda_host.KERNELS, folder / "kernels")
    text = (folder / "kernels" / "cuda" / file).read_text()
    assert line in text
    (folder / "kernels" / "cuda" / file).write_text(text.replace(line, fault))
    return folder / "kernels"


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(host_kernels, tmp_path, name):
    faulty = cuda_host.backend(planted(tmp_path, *FAULTS[name][:3]))
    try:
        found = self_check.first_fault(faulty, torch.device("cpu"))
    except RuntimeError as error:
        found = str(error)
    assert FAULTS[name][3] in (found or "nothing")


@pytest.mark.slow
def test_a_harmless_edit_is_not_caught(host_kernels, tmp_path):
    """Edited files are compiled with other flags, which must not be what the tests of planted faults detect."""
    edited = cuda_host.backend(planted(tmp_path, "product_stages.cuh", "row % 2 * 0x50", "0x50 * (row % 2)"))
    assert multiply(edited, 16, 16, 256, Format())
    assert cuda_host.State.in_dll(edited.library, "shim_state").bank_conflicts == 0
    assert self_check.first_fault(edited, torch.device("cpu")) is None


@pytest.mark.slow
def test_a_planted_bank_conflict_is_counted(host_kernels, tmp_path):
    faulty = cuda_host.backend(planted(tmp_path, "product_stages.cuh", "row % 2 * 0x50", "row % 2 * 0x10"))
    assert multiply(faulty, 16, 16, 256, Format())
    assert cuda_host.State.in_dll(faulty.library, "shim_state").bank_conflicts > 0


def sweep(folder, source):
    program = cuda_host.build(folder, cuda_host.SANITIZE, main=cuda_host.ROOT / "tests" / source)
    return subprocess.run([program], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["native/sweep.cpp", "cuda_host/sweep_fast.cpp"])
def test_under_sanitizers(host_kernels, source):
    done = sweep(cuda_host.KERNELS, source)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", OVERRUNS)
def test_the_sanitizers_catch_a_planted_overrun(host_kernels, tmp_path, name):
    assert "heap-buffer-overflow" in sweep(planted(tmp_path, *OVERRUNS[name]), "cuda_host/sweep_fast.cpp").stderr
