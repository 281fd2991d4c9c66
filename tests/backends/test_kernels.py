"""Every backend's cast and dequantize give the reference's bytes."""

import ctypes
import dataclasses
import functools

import pytest
import torch
from helpers import assert_same_bits, assert_same_packed, by_reference, every_value, moved, seeded_cast, wild

from mxquant import backends, ops, reference
from mxquant.formats import BLOCK_SIZES, DENSE_DTYPES, ELEMENTS, Q5_0, SCALE_RULES, SCALE_TYPES, Format, Packed

# One of each kind, for tests of shapes and layouts.
KINDS = [
    Format(),
    Format("fp6_e3m2", 64, "e8m0", "stochastic"),
    Format("fp4_e2m1", 16, "e4m3", "nearest"),
    Format("fp8_e4m3", 32, "row", "nearest"),
    Format("int8", 256, hadamard=True),
    Format("fp4_e3m0", 16, "e8m0", "even", fbgemm=True),
    Format("fp6_e2m3", 16, interleaved=True),
    Format("fp8_e4m3", interleaved=True),
]


@pytest.fixture
def check(backend, device):
    """Casts x and decodes the result on the backend, and compares both with the reference."""
    if backend is backends.REFERENCE:
        pytest.skip("the reference is what the others are compared with")

    def run(x, format, stochastic=False, signs=None, axis=-1):
        expected = by_reference(seeded_cast, x.movedim(axis, -1), format, stochastic, signs)
        signs = None if signs is None else signs.to(device)
        actual = seeded_cast(x.to(device).movedim(axis, -1), format, stochastic, signs)
        assert_same_packed(actual, expected)
        dense = by_reference(ops.dequantize, expected, x.dtype, axis)
        assert_same_bits(ops.dequantize(actual, x.dtype, axis), dense, format.spec)

    return run


def test_the_native_library_loaded():
    available, error = backends.cpu_backends()
    assert error is None
    assert "portable" in available


def test_the_element_tables_are_equal():
    library = backends.cpu_backends()[0]["portable"].library
    row = (ctypes.c_int32 * 6)()
    for index, element in enumerate(ELEMENTS.values()):
        assert library.mxq_element(index, row) == 0
        assert tuple(row) == dataclasses.astuple(element)[1:7]
    assert library.mxq_element(len(ELEMENTS), row) != 0


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("elem", ELEMENTS)
def test_every_scale_type_and_rule(check, elem, stochastic):
    for dtype in DENSE_DTYPES:
        x = wild(24, 96, dtype)
        for scale_type, rules in SCALE_TYPES.items():
            for rule in rules:
                check(x, Format(elem, 32, scale_type, rule), stochastic)


@pytest.mark.parametrize("rule", SCALE_TYPES["e4m3"])
def test_q5_0(check, rule):
    for x in wild(24, 96, torch.bfloat16), torch.zeros(2, 32), *(torch.randn(24, 96) * size for size in (1e-6, 1, 840)):
        for stochastic in False, True:
            check(x, dataclasses.replace(Q5_0, scale_rounding=rule), stochastic)


@pytest.mark.parametrize("elem", ELEMENTS)
def test_ordinary_data_under_float_scales(check, elem):
    for dtype, size in zip(DENSE_DTYPES, (1e-36, 3.0, 0.02), strict=True):
        for scale_type in ("e4m3", "tensor"):
            for rule in SCALE_TYPES[scale_type]:
                check((torch.randn(9, 512) * size).to(dtype), Format(elem, 16, scale_type, rule))


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp6_e2m3", "fp8_e5m2"])
def test_every_block_size(check, elem, block_size):
    for dtype in DENSE_DTYPES:
        check(wild(19, 512, dtype), Format(elem, block_size))
        check(wild(5, 300, dtype), Format(elem, block_size, scale_rounding="rceil"), stochastic=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("elem", ELEMENTS)
def test_every_16_bit_input(check, elem, dtype):
    values = every_value(dtype)
    # Neighbours in a block share a binade; a stride of 17 spreads a block over several.
    check(values, Format(elem))
    check(values[torch.arange(2**16) * 17 % 2**16], Format(elem, scale_rounding="even"))


@pytest.mark.parametrize("elem", ELEMENTS)
def test_float32_next_to_ties_and_thresholds(check, elem):
    element = ELEMENTS[elem]
    grid = torch.tensor([element.magnitude(code) for code in range(element.max_code + 1)])
    ties = (grid[1:] + grid[:-1]) / 2
    near = torch.cat([(ties.view(torch.int32) + ulps).view(torch.float32) for ulps in (-65536, -1, 0, 1, 65535)])
    x = torch.stack([near, -near, torch.full_like(near, element.max)], -1)
    for scale in (1.0, 2.0**100, 2.0**-126):
        check(torch.nn.functional.pad(x * scale, (0, 29)), Format(elem))
    thresholds = torch.tensor([1, 2**0.5, element.max / 2**element.emax, 2 - 2.0 ** -(element.mbits + 1)])
    thresholds = thresholds * torch.tensor([[2.0**-127], [2.0**-126], [1], [2.0**127]])
    maxima = (thresholds.reshape(-1, 1).view(torch.int32) + torch.arange(-2, 3, dtype=torch.int32)).view(torch.float32)
    for rule in SCALE_RULES:
        check(maxima.reshape(-1, 1), Format(elem, scale_rounding=rule))


@pytest.mark.parametrize("elem", ELEMENTS)
def test_every_code_under_every_scale(backend, device, elem):
    bits = ELEMENTS[elem].bits
    size = max(32, 2**bits)
    qdata = reference.pack((torch.arange(size) % 2**bits).to(torch.uint8), bits).expand(256, -1).contiguous()
    scale = torch.arange(256, dtype=torch.uint8).unsqueeze(1)
    for format, tensor_scale in [
        (Format(elem, size), None),
        (Format(elem, size, "e4m3", "nearest"), torch.tensor(0.3)),
        (Format(elem, size, "e4m3", "nearest", reciprocal=True), torch.tensor(0.3)),
    ]:
        # All rows at once, and a few moderate ones, for which kernels take a shorter path.
        for rows in (slice(None), slice(110, 126)):
            packed = Packed(qdata, scale, tensor_scale, format, size).rows(rows)
            for dtype in DENSE_DTYPES:
                expected = by_reference(ops.dequantize, packed, dtype)
                assert_same_bits(ops.dequantize(moved(packed, device), dtype), expected, format.spec)


@pytest.mark.parametrize("format", KINDS, ids=lambda format: format.spec)
def test_ragged_and_empty_shapes(check, format):
    for i, shape in enumerate([(1, 1), (3, 15), (70, 33), (2, 4097), (1, 8192 + 32), (0, 64), (4, 0)]):
        check(wild(*shape, DENSE_DTYPES[i % 3]), format, stochastic=i % 2 == 1)


@pytest.mark.parametrize("format", KINDS, ids=lambda format: format.spec)
def test_blocks_along_other_axes(check, format):
    for i, (shape, axis) in enumerate(
        [((64, 48), 0), ((300, 21), 0), ((3, 40, 5), 1), ((33, 2, 290), 0), ((5, 530), 0)]
    ):
        x = wild(shape[0], torch.Size(shape[1:]).numel(), DENSE_DTYPES[i % 3]).view(shape)
        check(x, format, stochastic=i % 2 == 1, axis=axis)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_hadamard(check, block_size):
    signs = torch.randint(0, 2, (block_size,)) * 2.0 - 1
    for dtype in DENSE_DTYPES:
        check(wild(11, 300, dtype), Format(block_size=block_size, hadamard=True))
        check(wild(300, 11, dtype), Format("fp8_e5m2", block_size, hadamard=True), True, signs, axis=0)
        check(torch.randn(4, 256).to(dtype), Format("fp4_e2m1", block_size, "e4m3", "nearest", hadamard=True))


@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp4_e3m0"])
def test_fbgemm_layout(check, elem):
    for rule in SCALE_RULES:
        for stochastic in (False, True):
            check(wild(40, 136), Format(elem, scale_rounding=rule, fbgemm=True), stochastic)


def test_noise_goes_on_past_32_bit_counters(backend, device):
    x, seed = torch.randn(8192), torch.tensor(-0x1234_5678_9ABC_DEF0)
    format, first_index = Format(scale_rounding="stochastic"), 3 * 2**33 - 96
    expected, actual = (Packed.empty(x.shape, format, where) for where in ("cpu", device))
    reference.cast(x, expected, True, seed, None, first_index)
    backend.cast(x.to(device), actual, True, seed.to(device), None, first_index)
    assert_same_packed(actual, expected)


@pytest.mark.parametrize("format", KINDS[:3], ids=lambda format: format.spec)
def test_threads_change_nothing(check, format, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    x = wild(520, 260, torch.bfloat16)
    check(x, format, stochastic=True)
    check(x, format, axis=0)
