"""The CUDA products at their seams: tensor cores, the general kernel, torch's matmul beyond them, and experts."""

import dataclasses
import itertools

import cuda_host
import pytest
import torch
from helpers import Recorder, by_reference, guarded, moved, relative_error

from mxquant import ops, reference
from mxquant.backends.gpu import GpuKernels, product_record
from mxquant.formats import BLOCK_SIZES, DENSE_DTYPES, ELEMENTS, Format, Packed

pytestmark = pytest.mark.parametrize("backend", cuda_host.BACKENDS, indirect=True)

HALVES = [torch.bfloat16, torch.float16]
each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)
NVFP4 = Format("fp4_e2m1", 16, "e4m3", "nearest")


@pytest.fixture
def tensor_cores(backend, device):
    """A product that only the tensor-core kernel can have made, since the general one stops at 8 rows."""
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the tensor-core product needs compute capability 8.0")

    def run(x, packed, bias=None):
        assert len(x) > 8
        out, bias = x.new_empty((len(x), packed.shape[0]), device=device), None if bias is None else bias.to(device)
        assert backend.linear(x.to(device), moved(packed, device), bias, None, out)
        return out.cpu()

    return run


def dense(packed):
    return by_reference(ops.dequantize, packed, torch.float32).double()


def whole_numbers(shape, format):
    """A weight that every element type holds exactly, under scales that differ from block to block."""
    weight = torch.tensor([-4.0, -2, -1, 0, 1, 2, 4])[torch.randint(7, shape)]
    if format.row_scaled:
        weight[..., :1] = 4
    powers = 2.0 ** torch.randint(3, (*shape[:-1], 1 if format.row_scaled else format.blocks(shape[-1])))
    repeats = shape[-1] if format.row_scaled else format.block_size
    weight *= powers.repeat_interleave(repeats, -1)[..., : shape[-1]]
    if format.scale_type != "e4m3":
        return by_reference(ops.cast, weight, format)
    packed = by_reference(ops.cast, weight, Format(format.elem_dtype, format.block_size))
    scale = torch.randint(0x38, 0x48, packed.scale.shape, dtype=torch.uint8) & 0x7C  # 1, 1.5, 2 or 3
    return Packed(packed.qdata, scale, torch.tensor(2.0 ** -ELEMENTS[format.elem_dtype].emax), format, shape[-1])


def assert_exact(backend, device, format, dtype, rows, outputs, inputs, shift=0):
    """Small whole numbers leave no rounding but the output's, so one misplaced value shows."""
    packed = whole_numbers((outputs, inputs), format)
    x, bias = torch.randint(-3, 4, (rows, inputs)).to(dtype), torch.randint(-9, 9, (outputs,)).to(dtype)
    expected = (x.double() @ dense(packed).T + bias).to(dtype)
    out, intact = guarded(expected + 1000, device)
    on_device = moved(packed, device)._replace(qdata=guarded(packed.qdata, device, shift)[0])
    if backend.linear(guarded(x, device, shift)[0], on_device, bias.to(device), None, out):
        assert torch.equal(out.cpu(), expected) and intact(), (format.spec, rows, outputs, inputs)
    else:
        assert rows > 8 and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)


@pytest.mark.parametrize("rows", range(1, 9))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["tensor cores", "general"])
def test_products_of_few_rows_are_exact(backend, device, dtype, rows):
    for outputs, inputs in [(1, 32), (9, 96), (16, 1024), (35, 1056), (17, 4256), (5, 0)]:
        assert_exact(backend, device, Format(), dtype, rows, outputs, inputs)


@pytest.mark.parametrize("rows", [9, 16, 17, 32, 33, 64, 65, 256])
def test_products_of_many_rows_are_exact(backend, device, rows):
    for dtype, (outputs, inputs) in zip(itertools.cycle(HALVES), [(1, 32), (129, 288), (35, 2336), (520, 544)]):
        assert_exact(backend, device, Format(), dtype, rows, outputs, inputs)


@each_half
@pytest.mark.parametrize("elem", ELEMENTS)
def test_products_are_exact_for_every_scale_type(backend, device, elem, dtype):
    formats = Format(elem), Format(elem, 16, "e4m3", "nearest"), Format(elem, 32, "row", "rceil")
    for format, rows in itertools.product(formats, (11, 40)):
        assert_exact(backend, device, format, dtype, rows, 37, 352)  # Odd rows of 6-bit codes are misaligned.


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_products_are_exact_for_every_block_size(backend, device, size):
    for format, rows in itertools.product(
        (Format("fp6_e3m2", size), Format("fp4_e2m1", size, "e4m3", "nearest")), (9, 20)
    ):
        assert_exact(backend, device, format, torch.float16, rows, 19, 800)


@pytest.mark.parametrize("rows", [3, 13, 70])
@pytest.mark.parametrize("format", [NVFP4, Format("fp6_e2m3", 256), Format("int8")], ids=lambda format: format.spec)
def test_every_tiling_is_exact(backend, device, tensor_cores, format, rows):
    """The tuples are `abi.Tiling`'s fields. The rows of scales are not aligned."""
    packed, x = whole_numbers((70, 2400), format), torch.randint(-3, 4, (rows, 2400)).bfloat16()
    bias = torch.randint(-9, 9, (70,)).bfloat16()
    expected, weight = (x.double() @ dense(packed).T + bias).bfloat16(), moved(packed, device)
    tilings = [(16, 1, 2, 1), (32, 2, 2, 2), (48, 1, 4, 3), (128, 1, 2, 5), (32, 1, 3, 10)]
    for tiling in tilings + [(16, 3, 2, 1)] * (rows <= 16):
        call, (out, intact) = product_record(weight), guarded(expected + 1000, device)
        call.tiling = tiling
        if backend.multiply(call, x.to(device), bias.to(device), out, rows, DENSE_DTYPES.index(x.dtype)):
            assert torch.equal(out.cpu(), expected) and intact(), tiling
        else:
            assert device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0)  # too little shared memory


@pytest.mark.parametrize("format", [Format(), NVFP4], ids=lambda format: format.spec)
def test_products_of_a_slice_of_a_weights_rows(backend, device, format):
    """Its scales start at any address, and the rows around it hold NaN."""
    packed, x = whole_numbers((24, 96), format), torch.randint(-3, 4, (9, 96)).bfloat16()
    for rows in (slice(start, start + 17) for start in range(1, 5)):
        weight = packed._replace(scale=torch.full_like(packed.scale, 255))
        weight.scale[rows] = packed.scale[rows]
        actual = ops.linear(x.to(device), moved(weight, device).rows(rows))
        assert torch.equal(actual.cpu(), (x.double() @ dense(packed)[rows].T).bfloat16())


@pytest.mark.parametrize("rows", [1, 40])
def test_a_product_sees_what_the_previous_kernel_wrote(backend, device, rows):
    """On a GPU it starts before that kernel ends. Each product here shifts its input by one place."""
    size, rounds = (2048, 200) if device.type == "cuda" else (64, 3)
    x, shift = torch.randn(rows, size, device=device).bfloat16(), torch.eye(size, device=device).roll(1, 0).bfloat16()

    def run():
        result = x
        for _ in range(rounds):
            weight = ops.cast(shift, Format())
            result = ops.linear(ops.linear(result, weight), weight)
        return result

    if device.type == "cuda":  # Only in a graph do the launches follow each other closely enough.
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = run()
        graph.replay()
    else:
        result = run()
    assert torch.equal(result, x.roll(2 * rounds, 1))


def test_searched_scales_are_multiplied_as_any_others(backend, device):
    """Only the cast lacks a kernel for this rule."""
    for format in (Format(scale_rounding="search"), Format("fp4_e2m1", 16, "e4m3", "search")):
        assert_exact(backend, device, format, torch.bfloat16, 11, 20, 128)


def test_products_with_unaligned_or_interleaved_weights(backend, device):
    assert_exact(backend, device, Format(), torch.bfloat16, 3, 20, 128, shift=2)
    assert_exact(backend, device, Format(fbgemm=True), torch.bfloat16, 3, 20, 128)


@each_half
@pytest.mark.parametrize("rows", [12, 40])
def test_products_keep_nan_to_its_row_and_column(tensor_cores, dtype, rows):
    for format, nan in ((Format(), 255), (NVFP4, 0x7F), (NVFP4, 0xFF)):
        x, packed = torch.randn(rows, 1056).to(dtype), by_reference(ops.cast, torch.randn(19, 1056), format)
        x[2, 1055], packed.scale[18, -1], packed.scale[3, 1] = torch.inf, nan, nan
        spoiled = torch.zeros(rows, 19, dtype=torch.bool)
        spoiled[2], spoiled[:, [3, 18]] = True, True
        assert torch.equal(tensor_cores(x, packed).isfinite(), ~spoiled)


def one_code_a_row(elem, format, scale, tensor_scale=None):
    """Row i has code i, modulo their number, at one place of its 32, and zeros at the others."""
    bits, rows = ELEMENTS[elem].bits, torch.arange(len(scale))
    codes = torch.zeros(len(rows), 32, dtype=torch.uint8)
    codes[rows, rows * 5 % 31] = (rows % 2**bits).to(torch.uint8)
    return Packed(reference.pack(codes, bits), scale.to(torch.uint8), tensor_scale, format, 32)


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


@each_half
@pytest.mark.parametrize("elem", ELEMENTS)
def test_products_decode_every_code(tensor_cores, elem, dtype):
    """NaN and Inf among them. Each is alone in its row, so a row of ones picks it."""
    packed = one_code_a_row(elem, Format(elem), torch.full((256, 1), 127))
    assert_same_values(tensor_cores(torch.ones(9, 32, dtype=dtype), packed)[8], dense(packed).sum(1))


@each_half
@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp6_e3m2", "int8"])
def test_products_decode_every_scale(tensor_cores, elem, dtype):
    ones, every_byte = torch.ones(9, 32, dtype=dtype), torch.arange(512) // 2
    packed = one_code_a_row(elem, Format(elem), every_byte[: 2 * (255 - ELEMENTS[elem].emax), None])
    assert_same_values(tensor_cores(ones, packed)[0], dense(packed).sum(1))
    scale = torch.stack([every_byte, every_byte.flip(0)], 1)
    for reciprocal in (False, True):
        format = Format(elem, 16, "e4m3", "nearest", reciprocal=reciprocal)
        packed = one_code_a_row(elem, format, scale, torch.tensor(2.0**-3))
        assert_same_values(tensor_cores(ones, packed)[0], dense(packed).sum(1))


@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp6_e2m3", "fp8_e4m3", "fp8_e5m2", "int8"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e-7), (torch.float16, 1e6), (torch.bfloat16, 1e-30), (torch.bfloat16, 1e30)]
)
def test_products_round_once_whatever_the_weights_range(tensor_cores, elem, dtype, size):
    """float16 holds none of these weights. The scales of a row rise, so that its sums are rescaled again and again."""
    rising = 2.0 ** (torch.arange(1280) // 128 - 9 + torch.randint(-2, 3, (20, 1)))
    packed = by_reference(ops.cast, torch.randn(20, 1280) * rising * size, Format(elem))
    for rows in (16, 17):
        x = (torch.randn(rows, 1280) * min(100 / size, 1e4)).to(dtype)
        exact = x.double() @ dense(packed).T
        assert relative_error(tensor_cores(x, packed), exact) < relative_error(exact.to(dtype), exact) + 1e-5


@each_half
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_hadamard_products_round_the_rotated_inputs_once(tensor_cores, dtype, size):
    for format in (Format(block_size=size, hadamard=True), Format("fp8_e4m3", size, "e4m3", "nearest", hadamard=True)):
        packed = by_reference(ops.cast, torch.randn(20, 300 + 5) / 1000, format)
        x, bias = torch.randn(9 + size // 8, 305).to(dtype), torch.randn(20).to(dtype) / 100
        x[0] = 60000  # Its rotation is out of float16's range.
        exact = x.double() @ dense(packed).T + bias
        for actual, wanted in zip(
            tensor_cores(x, packed, bias).split([1, len(x) - 1]), exact.split([1, len(x) - 1]), strict=True
        ):
            assert relative_error(actual, wanted) < torch.finfo(dtype).eps / 2


def test_codes_in_the_padding_are_no_part_of_a_product(backend, device):
    for dtype, length in itertools.product(DENSE_DTYPES, (32, 35)):
        packed = by_reference(ops.cast, torch.ones(3, length), Format("fp8_e4m3", 64))
        packed.qdata[:, length:] = 0x7F
        assert (
            ops.linear(torch.ones(length, dtype=dtype, device=device), moved(packed, device)).tolist() == [length] * 3
        )


def test_larger_products_are_left_to_torch(backend, device):
    packed = ops.cast(torch.ones(4, 32, device=device), Format())
    for dtype, rows, activations in (
        (torch.float32, 9, None),
        (torch.bfloat16, 257, None),
        (torch.bfloat16, 1, Format()),
    ):
        x, out = (torch.full((rows, width), 7.0, dtype=dtype, device=device) for width in (32, 4))
        assert not backend.linear(x, packed, None, activations, out) and (out == 7).all()


def torch_ops(function, *args):
    """The result, and the names of the ops inside it that are not views or allocations."""
    with Recorder() as recorder:
        result = function(*args)
    names = [func.overloadpacket.__name__ for func, _ in recorder.calls if not func.is_view]
    return result, [name for name in names if name not in ("new_empty", "new_zeros")]


@each_half
@pytest.mark.parametrize("format", [Format(), NVFP4, Format("fp6_e2m3", hadamard=True)], ids=lambda format: format.spec)
def test_beyond_the_kernels_products_are_a_dequantize_and_a_matmul(backend, device, monkeypatch, format, dtype):
    packed = ops.cast(torch.randn(264, 64, device=device), format)
    x, bias, grad = (torch.randn(shape, dtype=dtype, device=device) for shape in ((2, 300, 64), (264,), (2, 70, 264)))
    weight = ops.dequantize(packed, dtype)
    forward, backward = torch.nn.functional.linear(x, weight, bias), grad @ weight
    for tiles, rows in ((1, 512), (2, 300), (3, 1)):  # The last two are rounded to 256 and 128.
        monkeypatch.setattr(ops.products, "_DEVICE_TILE", rows * 64)
        result, called = torch_ops(ops.products._checked_linear, x, packed, bias, None)
        share = 2 if tiles > 1 and device.type == "cuda" else 8  # Into a slice, cuBLAS rounds before it adds the bias.
        assert called == ["addmm"] * tiles and relative_error(result, forward.cpu()) < torch.finfo(dtype).eps / share
        result, called = torch_ops(ops.products._matmul, grad, packed)
        assert called == ["addmm_"] * tiles and relative_error(result, backward.cpu()) < torch.finfo(dtype).eps


@each_half
@pytest.mark.parametrize("format", [Format(), NVFP4, Format(hadamard=True)], ids=lambda format: format.spec)
def test_products_with_quantized_activations(backend, device, format, dtype):
    packed, x = by_reference(ops.cast, torch.randn(20, 96) / 1000, format), torch.randn(12, 96).to(dtype) * 10000
    activations = dataclasses.replace(format, elem_dtype="fp8_e4m3")
    expected = by_reference(ops.linear, x.float(), packed, None, activations)
    actual = ops.linear(x.to(device), moved(packed, device), None, activations)
    assert actual.dtype == dtype and relative_error(actual, expected) < torch.finfo(dtype).eps


@pytest.fixture
def experts(backend, device, monkeypatch):
    """`ops.grouped`, which fails if it reads a tensor's values from Python: on a GPU that would be a wait."""

    def run(x, stack, ends, along_blocks=True, activations=None):
        operands = x.to(device), moved(stack, device), None if ends is None else ends.to(device)
        with monkeypatch.context() as patch:
            for name in ("tolist", "item", "__bool__", "__int__", "__index__", "cpu", "numpy"):
                patch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(f"Tensor.{name} waits for the GPU"))
            result, called = torch_ops(ops.experts._run, *operands, along_blocks, activations and activations.spec)
        assert not {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"} & set(called)
        return result.cpu()

    return run


def by_group(x, stack, sizes):
    parts = [rows.double() @ matrix.T for rows, matrix in zip(x[: sum(sizes)].split(sizes), dense(stack), strict=True)]
    return torch.nn.functional.pad(torch.cat(parts), (0, 0, 0, len(x) - sum(sizes))).to(x.dtype)


# The rows of each expert, and those that follow the last.
ROUTES = {
    "one token": ([0] * 31 + [1, 1] + [0] * 36 + [1], 0),
    "few rows": ([0, 17, 1, 0, 16, 8, 0], 3),
    "many rows": ([65, 0, 64, 3], 5),
    "no rows": ([0, 0], 2),
}


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_experts_are_exact_and_do_not_wait(experts, route, dtype):
    sizes, spare = ROUTES[route]
    for format, inputs in ((Format(), 288), (Format("fp6_e2m3"), 96), (Format("fp8_e4m3", 32, "row", "rceil"), 50)):
        stack = whole_numbers((len(sizes), 21, inputs), format)
        x, ends = torch.randint(-3, 4, (sum(sizes) + spare, inputs)).to(dtype), torch.tensor(sizes).cumsum(0)
        assert torch.equal(experts(x, stack, ends if inputs == 96 else ends.int()), by_group(x, stack, sizes))


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_experts_keep_their_own_tensor_scales(experts, dtype):
    stack = whole_numbers((4, 21, 64), NVFP4).as_rowwise()
    stack.tensor_scale.mul_(2.0 ** torch.randint(-3, 3, (4, 3, 1)).repeat_interleave(7, 1))
    x = torch.randint(-3, 4, (4, 5, 64)).to(dtype)
    for weight in (stack, stack._replace(format=dataclasses.replace(stack.format, reciprocal=True))):
        assert torch.equal(experts(x, weight, None).flatten(0, 1), by_group(x.flatten(0, 1), weight, [5] * 4))
        assert torch.equal(experts(x[0], weight, torch.tensor([1, 1, 3, 5])), by_group(x[0], weight, [1, 0, 2, 2]))


@each_half
@pytest.mark.parametrize("activations", [None, Format("int8", hadamard=True)], ids=["weight-only", "w4a8"])
def test_rotated_experts(experts, dtype, activations):
    stack, x = by_reference(ops.cast, torch.randn(3, 20, 70), Format(hadamard=True)), torch.randn(9, 70).to(dtype)
    ends = torch.tensor([4, 4, 8], dtype=torch.int32)
    expected = by_reference(ops.grouped, x.float(), stack, ends, True, activations)
    assert relative_error(experts(x, stack, ends, True, activations), expected) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("along_blocks", "activations"), [(False, None), (True, NVFP4)], ids=["backward", "w4a4"])
def test_experts_that_no_kernel_takes_do_not_wait_in_a_capture(experts, monkeypatch, along_blocks, activations):
    monkeypatch.setattr(GpuKernels, "is_capturing", lambda x: True)
    stack, x, ends = by_reference(ops.cast, torch.randn(3, 32, 32), NVFP4), torch.randn(7, 32), torch.tensor([4, 4, 6])
    x[4:6] *= 1000
    x[6] = torch.nan
    actual = experts(x, stack, ends, along_blocks, activations)
    monkeypatch.undo()
    expected = by_reference(ops.grouped, x, stack, ends, along_blocks, activations)
    assert all(relative_error(actual[rows], expected[rows]) < 1e-5 for rows in (slice(4), slice(4, 7)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["tensor cores", "general"])
def test_wrong_offsets_keep_the_experts_product_in_bounds(backend, device, dtype):
    stack, x = moved(whole_numbers((3, 20, 64), Format()), device), torch.ones(6, 64, dtype=dtype, device=device)
    for ends in ([-5, 2, 2**31 - 1], [6, 0, 6], [2**40, 2, -(2**40)]):
        out, intact = guarded(torch.zeros(6, 20, dtype=dtype), device)
        assert backend.stack_linear(
            x, stack, torch.tensor(ends, dtype=torch.int64 if ends[0] > 6 else torch.int32, device=device), out
        )
        assert intact() and out.isfinite().all()
