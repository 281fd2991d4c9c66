"""The matmuls agree with a float64 product on the dequantized weight."""

import dataclasses
import functools

import pytest
import torch
from helpers import by_reference, moved, relative_error

from mxquant import backends, ops, reference
from mxquant.formats import BLOCK_SIZES, ELEMENTS, Format, Packed

ROWS = [1, 7, 35]  # The kernels take one row, tiles of 1, 2 and 4 rows, or from 33 rows on, panels.


def dense(packed):
    return by_reference(ops.dequantize, packed, torch.float32).double()


def weight(outputs, inputs, format):
    # Blocks get scales of their own, so that a scale taken from the wrong block shows.
    spread = 2.0 ** torch.randint(-3, 3, (outputs, inputs // 16 + 1)).repeat_interleave(16, 1)[:, :inputs]
    return by_reference(ops.cast, torch.randn(outputs, inputs) * spread, format)


@pytest.fixture
def linear(backend, device):
    def run(x, packed, bias=None, activations=None):
        return ops.linear(
            x.to(device), moved(packed, device), None if bias is None else bias.to(device), activations
        ).cpu()

    return run


@pytest.fixture
def check(linear):
    def run(rows, outputs, inputs, format):
        packed, x, bias = weight(outputs, inputs, format), torch.randn(rows, inputs), torch.randn(outputs)
        error = relative_error(linear(x, packed, bias), x.double() @ dense(packed).T + bias)
        assert error < 1e-4, (rows, outputs, inputs, format.spec)

    return run


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("elem", ELEMENTS)
def test_every_element_and_scale_type(check, elem, rows):
    for format in (Format(elem), Format(elem, 16, "e4m3", "nearest"), Format(elem, 32, "row", "nearest")):
        check(rows, 37, 300, format)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("hadamard", [False, True])
def test_every_block_size(check, block_size, hadamard):
    for rows in ROWS:
        for elem in ("fp4_e2m1", "fp6_e3m2"):
            check(rows, 18, 600, Format(elem, block_size, hadamard=hadamard))


@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp8_e4m3"])
def test_shapes(check, elem, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    for rows in [*range(1, 10), *range(31, 39)]:
        check(rows, 67, 160, Format(elem))
    for shape in [(1, 9, 1), (2, 3, 4200), (6, 3, 4200), (1, 600, 512), (33, 200, 256), (530, 20, 33)]:
        check(*shape, Format(elem))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", ROWS)
def test_half_precision_rounds_once(linear, dtype, rows):
    packed, x, bias = weight(50, 256, Format()), torch.randn(rows, 256).to(dtype), torch.randn(50).to(dtype)
    exact = x.double() @ dense(packed).T + bias.double()
    actual = linear(x, packed, bias)
    assert actual.dtype == dtype
    assert relative_error(actual, exact) < relative_error(exact.to(dtype), exact) + 1e-4


def test_leading_dimensions_strides_and_empty_operands(linear):
    packed, x = weight(10, 64, Format()), torch.randn(64, 3, 4).permute(1, 2, 0)
    bias = torch.randn(20)[::2]
    assert relative_error(linear(x, packed, bias), x.double() @ dense(packed).T + bias) < 1e-4
    assert linear(x[0, 0], packed).shape == (10,)
    assert linear(x[:0], packed).shape == (0, 4, 10)
    assert linear(x, weight(0, 64, Format())).shape == (3, 4, 0)
    assert torch.equal(linear(torch.ones(2, 0), weight(10, 0, Format()), bias), bias.expand(2, 10))


@pytest.mark.parametrize("rows", [2, 33])
@pytest.mark.parametrize("size", [1e-36, 1e-25, 1e25, 1e34])
def test_activations_keep_their_precision_at_any_size(linear, rows, size):
    packed, x = weight(20, 128, Format()), torch.randn(rows, 128) * size
    assert relative_error(linear(x, packed), x.double() @ dense(packed).T) < 1e-4


@pytest.mark.parametrize("rows", [2, 33])
def test_an_outlier_costs_only_its_own_block_precision(linear, rows):
    w, x = torch.randn(20, 128), torch.randn(rows, 128)
    w[:, 32:64], x[:, 40] = 0, 1e6
    packed = by_reference(ops.cast, w, Format())
    assert relative_error(linear(x, packed), x.double() @ dense(packed).T) < 1e-4


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("activations", [None, Format("int8")])
def test_the_largest_sums_do_not_overflow(linear, rows, activations):
    packed = by_reference(ops.cast, torch.tensor([[6.0], [-6.0]]).expand(2, 256), Format())
    for value in (127 / 64, -127 / 64):
        actual = linear(torch.full((rows, 256), value), packed, None, activations)
        torch.testing.assert_close(actual, torch.tensor([1536.0, -1536.0]).expand(rows, 2) * value)


@pytest.mark.parametrize("rows", [3, 33])
@pytest.mark.parametrize("activations", [None, Format("int8"), Format("fp4_e2m1")])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_activation_spoils_its_row_only(linear, rows, activations, bad):
    x = torch.randn(rows, 70)
    x[1, 69] = bad
    finite = linear(x, weight(20, 70, Format()), None, activations).isfinite()
    assert torch.equal(finite, (torch.arange(rows) != 1).unsqueeze(1).expand(rows, 20))


@pytest.mark.parametrize("rows", [1, 33])
def test_a_nan_weight_block_spoils_its_output_only(linear, rows):
    packed = weight(20, 96, Format())
    packed.scale[7, 0] = 255
    assert torch.equal(linear(torch.randn(rows, 96), packed).isnan(), (torch.arange(20) == 7).expand(rows, 20))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("elem", ["int8", "fp8_e4m3", "fp4_e2m1"])
def test_quantized_activations(linear, rows, elem):
    x, bias = torch.randn(rows, 200), torch.randn(70)
    x[:, 32:64] = 0
    for format in [
        Format(scale_rounding="even"),
        Format(block_size=16, hadamard=True),
        Format(block_size=64),
        Format("fp4_e2m1", 16, "e4m3", "nearest"),
        Format("fp8_e4m3", 32, "row", "rceil"),
    ]:
        packed, activations = weight(70, 200, format), dataclasses.replace(format, elem_dtype=elem)
        rounded = by_reference(ops.cast, x, activations)
        expected = dense(ops.unrotated(rounded)) @ dense(ops.unrotated(packed)).T + bias
        assert relative_error(linear(x, packed, bias, activations), expected) < 1e-4, format.spec


def test_products_in_tiles(backend, device, linear, monkeypatch):
    monkeypatch.setattr(ops.products, "_CPU_TILE", 1000)
    monkeypatch.setattr(ops.products, "_DEVICE_TILE", 1000)
    packed, x, bias = weight(45, 100, Format(hadamard=True)), torch.randn(2, 9, 45), torch.randn(45)
    across = ops.matmul(x.to(device), moved(packed, device)).cpu()
    assert relative_error(across, x.double() @ dense(packed)) < 1e-5
    assert relative_error(linear(across, packed, bias), across.double() @ dense(packed).T + bias) < 1e-4


@pytest.mark.parametrize("rows", [1, 2, 5, 33])
@pytest.mark.parametrize("elem", ["fp4_e2m1", "int8", "fp6_e2m3", "fp6_e3m2"])
@pytest.mark.parametrize("outlier", [1.0, 1e3, 1e6])
def test_the_documented_bound_holds_for_each_output(linear, rows, elem, outlier):
    w, x = torch.randn(40, 256), torch.randn(rows, 256)
    w[:, 5::32], x[:, 5::32] = 0, outlier  # Each block's largest input meets a zero weight.
    packed = by_reference(ops.cast, w, Format(elem))
    weights = dense(packed)
    bound = 2**-20 * x.double().abs() @ weights.abs().T
    if elem != "fp6_e3m2":
        block_maxima = x.double().abs().unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)
        bound += block_maxima / 65000 @ weights.abs().T
    assert ((linear(x, packed) - x.double() @ weights.T).abs() <= bound).all()


@pytest.mark.parametrize("elem", ELEMENTS)
def test_every_code_alone(linear, elem):
    """Output i has code i at one place of its block, and zeros at the others."""
    element, codes = ELEMENTS[elem], torch.arange(1 << ELEMENTS[elem].bits, dtype=torch.uint8)
    for block_size in 16, 32:
        blocks = torch.zeros(len(codes), 96, dtype=torch.uint8)
        blocks[codes.long(), codes.long() * 5 % 96] = codes
        scales = torch.full((len(codes), 96 // block_size), 127, dtype=torch.uint8)
        packed = Packed(reference.pack(blocks, element.bits), scales, None, Format(elem, block_size), 96)
        torch.testing.assert_close(linear(torch.ones(96), packed), dense(packed).sum(1).float(), equal_nan=True)


@pytest.mark.parametrize("outputs", [1, 7, 33, 130, 257])
def test_one_row_against_any_number_of_outputs(check, outputs):
    for format in (
        Format(),
        Format(block_size=16),
        Format(block_size=128),
        Format("fp6_e2m3", 16),
        Format("int8"),
        Format("int8", 16),
        Format("int8", 64),
    ):
        for inputs in 16, 48, 96, 160:
            check(1, outputs, inputs, format)


INTEGER_FORMATS = [
    Format(),
    Format("fp4_e2m1", 16, "e4m3", "nearest"),
    Format("fp6_e2m3"),
    Format("int8"),
    Format("int8", 16),
]


@pytest.mark.parametrize("format", INTEGER_FORMATS, ids=lambda format: format.spec)
def test_integer_products_of_the_largest_codes(linear, format):
    top = format.element.max
    packed = by_reference(ops.cast, torch.tensor([[top], [-top]]).expand(2, 128), format)
    if format.elem_dtype == "int8":
        packed.qdata[1] = 0x80  # No cast writes -128, but other tools' files may hold it.
    for rows in ROWS:
        x = torch.tensor([127 / 64, -127 / 64]).repeat(rows)[:rows, None].expand(rows, 128)
        for activations in None, dataclasses.replace(format, elem_dtype="int8"):
            torch.testing.assert_close(linear(x, packed, None, activations), (x.double() @ dense(packed).T).float())


@pytest.mark.parametrize("format", INTEGER_FORMATS, ids=lambda format: format.spec)
def test_int8_activations_with_every_integer_format(linear, format):
    packed, activations = weight(21, 176, format), dataclasses.replace(format, elem_dtype="int8")
    for rows in ROWS:
        x = torch.randn(rows, 176) * 2.0 ** torch.randint(-4, 4, (rows, 1))
        expected = dense(by_reference(ops.cast, x, activations)) @ dense(packed).T
        assert relative_error(linear(x, packed, None, activations), expected) < 1e-4


@pytest.mark.parametrize("scale_type", ["e8m0", "e4m3"])
@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp8_e4m3"])
def test_every_scale_byte(linear, elem, scale_type):
    """Output i has the scale byte i, and a single weight of 1."""
    format = Format(elem, 16, scale_type, "nearest")
    codes = torch.eye(16, dtype=torch.uint8).repeat(16, 1) * (format.element.bias << format.element.mbits)
    qdata = reference.pack(codes, format.element.bits)
    top = torch.tensor(0.75) if scale_type == "e4m3" else None
    packed = Packed(qdata, torch.arange(256, dtype=torch.uint8).unsqueeze(1), top, format, 16)
    for rows in ROWS:
        expected = dense(packed).sum(1).float().expand(rows, 256)
        torch.testing.assert_close(linear(torch.ones(rows, 16), packed), expected, atol=0, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("elem", ["fp4_e2m1", "int8", "fp8_e4m3", "fp8_e5m2"])
def test_nans_stay_out_of_the_row_before_them(linear, elem):
    """The kernels read 32 weights at a time, and these rows end after 16 of them."""
    packed = weight(20, 48, Format(elem, 16))
    packed.scale[7], packed.qdata[7] = 255, 0x7F
    for rows in ROWS:
        assert torch.equal(linear(torch.randn(rows, 48), packed).isnan(), (torch.arange(20) == 7).expand(rows, 20))


def test_rows_of_more_than_64_blocks(check):
    for block_size in BLOCK_SIZES:
        check(2, 17, 4500, Format("fp6_e2m3", block_size))


@pytest.mark.parametrize("name", [name for name in backends.cpu_backends()[0] if name.startswith("avx")])
def test_a_rows_result_depends_on_neither_the_batch_nor_the_threads(name, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    x, bias = torch.randn(70, 400), torch.randn(100)
    with backends.use(backends.cpu_backends()[0][name]):
        for format in INTEGER_FORMATS:
            packed = weight(100, 400, format)
            torch.set_num_threads(1)
            alone = torch.stack([ops.linear(row, packed, bias) for row in x])
            torch.set_num_threads(3)
            for rows in 7, 32, 70:
                assert torch.equal(ops.linear(x[:rows], packed, bias), alone[:rows])
