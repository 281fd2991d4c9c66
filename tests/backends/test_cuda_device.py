"""Streams, threads, graphs and second devices: what only a real GPU can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cuda_host
import pytest
import torch
from helpers import assert_same_bits, assert_same_packed, by_reference, relative_error

from mxquant import backends, ops
from mxquant.formats import Format

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

each_format = pytest.mark.parametrize(
    "format",
    [
        Format(),
        Format("fp4_e2m1", 16, "e4m3", "nearest", hadamard=True),
        Format("fp8_e4m3", 32, "row", "nearest"),
    ],
    ids=lambda format: format.spec,
)


@pytest.fixture(autouse=True)
def _checked_kernels():
    """The self-check waits for the device, so it is got out of the way first."""
    for index in range(min(2, torch.cuda.device_count())):
        assert backends.select(torch.empty(0, device=f"cuda:{index}")).name == "cuda"


def every_op(x, format):
    packed, ends = ops.cast(x, format), torch.arange(5, 25, 5, device=x.device)
    products = [ops.linear(rows, packed) for rows in (x[:3], x[:20], x.repeat(3, 1))]
    experts = ops.grouped(x[:22], packed.map_rows(lambda part: part.unflatten(0, (4, -1))), ends, True, None)
    return packed, ops.dequantize(packed, x.dtype), *products, ops.matmul(x[:, : len(x)], packed), experts


def assert_right(results, x, format):
    packed, dense, *products = by_reference(every_op, x, format)
    assert_same_packed(results[0], packed)
    assert_same_bits(results[1], dense)
    for actual, expected in zip(results[2:], products, strict=True):
        assert relative_error(actual, expected) < 0.01


def behind_a_delay(x, format, index=0):
    """Run on a new stream whose input arrives late: work on any other stream would read zeros."""
    source, stream = x.to(f"cuda:{index}"), torch.cuda.Stream(index)
    late = torch.zeros_like(source)
    with torch.cuda.stream(stream):
        # A first launch loads its kernel and a first allocation its memory, and either may wait for the device.
        every_op(source, format)
        torch.cuda.synchronize(index)
        with torch.cuda.device(index):
            torch.cuda._sleep(10**9)
        results = every_op(late.copy_(source), format)
    assert not stream.query(), "something waited for the stream"
    stream.synchronize()
    return results


@each_format
def test_a_side_stream_with_no_wait(format):
    x = torch.randn(64, 256).bfloat16()
    assert_right(behind_a_delay(x, format), x, format)


@each_format
def test_a_new_thread(format):
    x = torch.randn(64, 256).bfloat16()
    with ThreadPoolExecutor(1) as pool:
        assert_right(pool.submit(behind_a_delay, x, format).result(), x, format)


@each_format
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(format):
    x = torch.randn(64, 256).bfloat16()
    assert_right(every_op(x.to("cuda:1"), format), x, format)
    assert_right(behind_a_delay(x, format, 1), x, format)
    assert torch.cuda.current_device() == 0


@each_format
def test_a_graph_reads_new_inputs_and_draws_new_noise(format):
    static, graph = torch.zeros(64, 256, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    every_op(static, format)
    with torch.cuda.graph(graph):
        results, noisy = every_op(static, format), ops.cast(static, format, stochastic=True)
    for size in (100, 1):
        x = torch.randn(64, 256).bfloat16() * size
        static.copy_(x)
        graph.replay()
        assert_right(results, x, format)
    before = noisy.qdata.clone()
    graph.replay()
    assert not torch.equal(noisy.qdata, before)


@each_format
def test_the_reference_gives_the_same_bytes_on_a_gpu(format):
    x = torch.randn(64, 256).bfloat16()
    assert_right(by_reference(every_op, x.cuda(), format), x, format)


def test_the_first_use_can_be_inside_a_capture():
    script = """
import torch
from mxquant import formats, ops
from mxquant.backends import cuda
x, graph = torch.full((32,), 6.0, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    packed = ops.cast(x, formats.Format())
graph.replay()
print(packed.qdata[0].item(), len(cuda._chosen), ops.dequantize(packed, x.dtype)[0].item(), len(cuda._chosen))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=cuda_host.ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["119", "0", "6.0", "1"], done.stderr


def test_after_a_fault_the_error_says_to_restart():
    script = """
import contextlib, torch
from mxquant import formats, ops
x = torch.ones(32, device="cuda")
ops.cast(x, formats.Format())
with contextlib.suppress(RuntimeError):
    x[torch.tensor([99], device="cuda")].item()
ops.cast(x, formats.Format())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=cuda_host.ROOT, capture_output=True, text=True)
    assert "restart with MXQUANT_BACKEND=basic" in done.stderr, done.stderr


@pytest.mark.parametrize("along_blocks", [True, False], ids=["forward", "backward"])
def test_experts_with_many_rows_and_fp8_products_can_be_captured(along_blocks):
    float8, graph = Format("fp8_e4m3", 32, "row", "nearest"), torch.cuda.CUDAGraph()

    def step(x, ends):
        stack, weight = ops.cast(x[:192].view(3, 64, 64), Format()), ops.cast(x[:48], float8)
        return ops.grouped(x, stack, ends, along_blocks, None), ops.linear(x, weight, None, float8)

    x, ends = torch.randn(1200, 64).bfloat16(), torch.tensor([5, 5, 700])
    static = torch.ones_like(x, device="cuda"), torch.tensor([100, 200, 800], device="cuda")
    step(*static)
    with torch.cuda.graph(graph):
        results = step(*static)
    static[0].copy_(x), static[1].copy_(ends)
    graph.replay()
    for actual, expected in zip(results, by_reference(step, x, ends), strict=True):
        assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["main", "tiled"])
def test_indices_past_32_bits(dtype):
    rows, length = 2**22 + 16, 1024
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    tail, x = torch.randn(16, length).to(dtype), torch.zeros(rows, length, dtype=dtype, device="cuda")
    x[-16:] = tail
    packed, expected = ops.cast(x, Format()), by_reference(ops.cast, tail, Format())
    assert_same_packed(packed.rows(slice(-16, None)), expected)
    dense = by_reference(ops.dequantize, expected, dtype)
    assert_same_bits(ops.dequantize(packed, dtype)[-16:], dense)
    picks = torch.eye(8, length, dtype=dtype, device="cuda")
    assert torch.equal(ops.linear(picks, packed)[:, -16:].cpu(), dense[:, :8].T)
    del x, packed
    torch.cuda.empty_cache()
