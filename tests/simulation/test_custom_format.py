"""Custom formats against gfloat, against the built-in formats, and by their properties."""

import io
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization import FqnToConfig

import mxquant
from mxquant import CustomFormat, Float8Config, MXConfig, MXTensor, backends, fake_quantize, reference
from mxquant.formats import ELEMENTS, SCALE_RULES
from mxquant.ops import draw_seed

FLOATS = [f"e{x}m{y}" for x in range(1, 8) for y in range(8 - x)] + ["e5m6", "e7m4", "e5m10"]
INTEGERS = [f"int{n}" for n in (2, 3, 4, 5, 6, 7, 8, 12)]
MODES = {"even": "TiesToEven", "away": "TiesToAway", "zero": "TowardZero", "stochastic": "Stochastic"}
SCALES = [("e8m0", rule) for rule in SCALE_RULES] + [("e4m3", rule) for rule in ("nearest", "ceil", "search")]
SCALES += [("float16", "nearest"), ("float16", "ceil"), ("float32", "nearest")]
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(scope="module")
def gfloat(oracle):
    return oracle("gfloat")


def gfloat_type(gfloat, name):
    """gfloat's description of an element type, from its name alone."""
    is_int = name.startswith("int")
    x, y = (0, int(name[3:]) - 1) if is_int else map(int, name[1:].split("m"))
    return gfloat.FormatInfo(
        name,
        1 + x + y,
        1 + y,
        bias=0 if is_int else 2 ** (x - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=not is_int,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=is_int,
    )


def same_bits(a, b):
    a, b = (x.cpu().float().nan_to_num(math.inf).view(torch.int32) for x in (a, b))
    return torch.equal(a, b)


def seeded():
    return torch.Generator().manual_seed(1)


def hard_values(shape, dtype=torch.float32):
    """Values of many sizes, with ties, zeros, extremes and sometimes a NaN or an Inf."""
    x = torch.randn(shape) * 2.0 ** torch.randint(-6, 6, shape)
    x = x.where(torch.rand(shape) < 0.7, x.mul(4).round() / 4) * random.choice([1, 1, 1, 2.0**-20, 2.0**-130, 2.0**110])
    x, info = x.to(dtype), torch.finfo(dtype)
    for value in random.sample([0.0, -0.0, info.max, info.tiny, math.nan, -math.inf], random.randrange(3)):
        x.view(-1)[random.randrange(x.numel())] = value
    return x


@pytest.fixture(autouse=True)
def _seed_python():
    random.seed(0)


@pytest.mark.parametrize("rounding", MODES)
def test_every_code_and_tie_rounds_as_in_gfloat(gfloat, backend, device, rounding):
    for name in FLOATS + INTEGERS:
        info = gfloat_type(gfloat, name)
        codes = gfloat.decode_ndarray(info, np.arange(2 ** (info.k - 1)))
        top = 2.0 ** (math.floor(math.log2(codes[-1])) + 1)  # Below this, a row's scale is 1.
        edges = torch.tensor([*codes, top], dtype=torch.float32)
        points = torch.cat([edges[:-1].lerp(edges[1:], share) for share in (0, 0.25, 0.5, 0.75)])
        x = torch.cat([points, points.nextafter(edges[0]), points.nextafter(edges[-1]), edges[-1:].nextafter(edges[0])])
        x = torch.cat([x, -x])
        noise = reference.element_noise(draw_seed(x.device, seeded()), torch.arange(len(x))).numpy()
        mode = gfloat.RoundMode[MODES[rounding]]
        # gfloat's integers have one more negative value, which a symmetric range leaves out.
        clipped = x.double().numpy().clip(-codes[-1], None) if name in INTEGERS else x.double().numpy()
        expected = gfloat.round_ndarray(info, clipped, mode, sat=True, srbits=noise, srnumbits=16)
        format = CustomFormat(name, None, scale_rounding="floor", rounding=rounding)
        assert same_bits(fake_quantize(x.to(device), format, generator=seeded()), torch.from_numpy(expected)), name


@pytest.mark.parametrize("name, size", [("e2m1", 32), ("e3m1", 8), ("e1m2", 5), ("e4m0", 16), ("e5m2", 3)])
@pytest.mark.parametrize("rounding", ["even", "away", "zero"])
def test_blocks_are_scaled_as_in_gfloat(gfloat, oracle, name, size, rounding):
    info = gfloat.BlockFormatInfo(name, gfloat_type(gfloat, name), size, oracle("gfloat.formats").format_info_ocp_e8m0)
    x, mode = torch.randn(12, size) * 2.0 ** torch.randint(-130, 100, (12, 1)), gfloat.RoundMode[MODES[rounding]]
    expected = [gfloat.quantize_block(info, block, gfloat.compute_scale_amax, mode) for block in x.double().numpy()]
    actual = fake_quantize(x.flatten(), CustomFormat(name, size, rounding=rounding))
    assert same_bits(actual, torch.from_numpy(np.concatenate(expected)))


def test_a_custom_format_that_equals_a_built_in_one_gives_its_values():
    pairs = [(CustomFormat("e2m1"), "mxfp4"), (CustomFormat("e2m3"), "mxfp6"), (CustomFormat("int8"), "mxint8")]
    pairs += [(CustomFormat("e2m1", 16, "e4m3"), "nvfp4"), (CustomFormat(torch.float8_e4m3fn), "mxfp8")]
    pairs += [(CustomFormat("fp8_e4m3", None, torch.float32), Float8Config())]
    for name, (scale, rule), noisy in itertools.product(ELEMENTS, SCALES[:10], (False, True)):
        if scale == "e8m0" or rule in ("search", "ceil" if noisy else "nearest"):
            size, custom_name = random.choice([16, 32, 128]), name if name.startswith("fp8") else name.split("_")[-1]
            config = MXConfig(
                elem_dtype=name,
                block_size=size,
                scale_rounding=rule if scale == "e8m0" or rule == "search" else None,
                stochastic_casting=noisy,
                round_scales_to_power_of_2=scale == "e8m0",
            )
            pairs.append((CustomFormat(custom_name, size, scale, rule, "stochastic" if noisy else "even"), config))
    for custom, built_in in pairs:
        x, axis = hard_values((3, 70, 50), random.choice(DTYPES)), random.randrange(3)
        ours, packed = (fake_quantize(x, each, axis=axis, generator=seeded()) for each in (custom, built_in))
        assert same_bits(ours, packed), custom


def test_every_backend_gives_the_reference_s_values(backend, device):
    blocks = [1, 2, 3, 8, 16, 17, 32, 100, 10**9, None, (16, 16), (3, 5), (1, 4), (4, 1), (128, 128)]
    shapes = [(1, 1), (5, 67), (33, 48), (70, 96), (2, 19, 3), (3, 2, 35, 20), (20, 1, 1), (3, 4500)]
    for block, (scale, rule) in itertools.product(blocks, SCALES):
        name = random.choice([*FLOATS, *INTEGERS, "e7m23", "int25"])
        format = CustomFormat(name, block, scale, rule, random.choice(list(MODES)))
        x = hard_values(random.choice(shapes[:-1] if rule == "search" else shapes), random.choice(DTYPES))
        x, axis = x.mT if random.random() < 0.2 else x, random.randrange(x.dim())
        actual = fake_quantize(x.to(device), format, axis=axis, generator=seeded())
        with backends.use(backends.REFERENCE):
            expected = fake_quantize(x, format, axis=axis, generator=seeded())
        assert actual.is_contiguous() and actual.dtype == x.dtype
        assert same_bits(actual, expected), (format, x.shape, x.dtype, axis)


@pytest.mark.parametrize("scale", ["e8m0", "float16", "float32"])
def test_a_tile_is_rounded_as_one_block_of_its_values(scale):
    x = torch.randn(2, 10, 13) * 2.0 ** torch.randint(-4, 4, (2, 10, 13))
    actual = fake_quantize(x, CustomFormat("e3m1", (4, 5), scale))
    for batch, row, column in itertools.product(range(2), range(0, 10, 4), range(0, 13, 5)):
        tile = batch, slice(row, row + 4), slice(column, column + 5)
        assert torch.equal(actual[tile].flatten(), fake_quantize(x[tile].flatten(), CustomFormat("e3m1", None, scale)))
    assert torch.equal(fake_quantize(x.mT, CustomFormat("e3m1", (4, 5), scale), axis=1), actual.mT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_float_scales_give_the_usual_symmetric_int4(dtype):
    x = torch.randn(50, 24)
    scale = (x.abs().amax(-1, keepdim=True) / 1.75).to(dtype).float() / 4
    expected = torch.round(x / scale).clamp(-7, 7) * scale
    assert torch.equal(fake_quantize(x, CustomFormat("int4", 24, dtype)), expected)


@pytest.mark.parametrize("block", [7, None, (4, 4)])
@pytest.mark.parametrize("name", ["e2m1", "e3m0", "int3", "e7m1"])
def test_properties_of_the_roundings(name, block):
    x = torch.randn(32, 28)
    even, zero = (fake_quantize(x, CustomFormat(name, block, rounding=mode)) for mode in ("even", "zero"))
    assert torch.equal(fake_quantize(even, CustomFormat(name, block)), even)
    assert torch.equal(fake_quantize(-8 * x, CustomFormat(name, block)), -8 * even)
    assert (zero.abs() <= x.abs()).all() and ((even - x).abs() <= (zero - x).abs()).all()
    for scale, mode in itertools.product(["e8m0", "e4m3"], ["even", "zero"]):
        formats = [CustomFormat(name, block, scale, rule, mode) for rule in ("search", None)]
        searched, plain = ((fake_quantize(x, format) - x).norm() for format in formats)
        assert searched <= plain


@pytest.mark.parametrize("scale", ["e8m0", "e4m3", "float16", "float32"])
def test_stochastic_rounding_is_unbiased_by_default(scale):
    x = torch.randn(4, 10)
    draws = fake_quantize(x.expand(20_000, 4, 10), CustomFormat("int3", (2, 5), scale, rounding="stochastic")).double()
    assert ((draws.mean(0) - x).abs() <= 5 * draws.std(0) / len(draws) ** 0.5 + 1e-3).all() and draws.std(0).max() > 0.1


def test_a_value_that_is_not_finite_spoils_only_its_block():
    x = torch.randn(4, 6)
    x[0, 0], x[3, 5] = math.inf, math.nan
    spoiled = torch.block_diag(torch.ones(2, 3), torch.ones(2, 3)).bool()
    for scale in "e8m0", "e4m3", "float16", "float32":
        format = CustomFormat("e2m1", (2, 3), scale)
        assert same_bits(
            fake_quantize(x, format), fake_quantize(x.where(~spoiled, 0), format).where(~spoiled, math.nan)
        )


def test_empty_and_meta_tensors():
    for x, block in itertools.product(
        [torch.empty(0, 4), torch.empty(4, 0), torch.empty(3, 4, device="meta")], [None, 3]
    ):
        y = fake_quantize(x, CustomFormat("int4", block, "e4m3"))
        assert (y.shape, y.device) == (x.shape, x.device)


@pytest.mark.parametrize("format", [CustomFormat("int4", 8), CustomFormat("e2m1", (4, 4), "e4m3")], ids=str)
def test_gradients_autocast_and_vmap(format):
    x = torch.randn(3, 10, 12, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.vmap(lambda sample: fake_quantize(sample, format, axis=0), 1)(x)
    assert torch.equal(y, torch.stack([fake_quantize(sample, format, axis=0) for sample in x.unbind(1)]))
    y.backward(grad := torch.randn_like(y))
    assert torch.equal(x.grad, grad.transpose(0, 1))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_as_one_graph(compiler):
    def step(x, format):
        return fake_quantize(x, format, axis=0) + fake_quantize(x, CustomFormat("e3m1", (2, 4), "float16"))

    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for rows, block in (9, 4), (11, 5), (12, None):
        x, format = torch.randn(rows, 20, requires_grad=True), CustomFormat("int4", block)
        assert torch.equal(y := compiled(x, format), step(x, format))
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))
    noisy = CustomFormat("int4", rounding="stochastic")
    assert not torch.equal(compiled(x, noisy), compiled(x, noisy))


def test_a_format_is_a_value_that_can_be_stored():
    format = CustomFormat("e3m1", [np.int64(4), 8], torch.float16)
    assert format == CustomFormat("e3m1", (4, 8), "float16", "nearest") and format.bits_per_value() == 5.5
    assert CustomFormat("int4", None, "float32").bits_per_value(64) == 4.5
    torch.save(format, file := io.BytesIO())
    assert {torch.load(io.BytesIO(file.getvalue()), weights_only=True)} == {format}


@pytest.mark.parametrize(
    "call, message",
    [
        *[
            (lambda name=name: CustomFormat(name), "elem_dtype=.* 1 to 7 exponent bits .* 2 to 25 bits")
            for name in ("e0m0", "e0m3", "e8m7", "e2m24", "int1", "mxfp4", torch.float32, None, ["e2m1"])
        ],
        *[
            (lambda size=size: CustomFormat("e2m1", size), r"block_size=.* positive int .* \(rows, columns\) .* None")
            for size in (0, -4, 2.5, True, (16, 0), (2, 2, 2), "32", 2**70)
        ],
        (lambda: CustomFormat("e2m1", scale_dtype="e5m2"), "scale_dtype='e5m2' .* 'float16' or 'float32'"),
        (lambda: CustomFormat("e2m1", 16, "e4m3", "floor"), "scale_rounding='floor' .* 'nearest', 'ceil' or 'search'"),
        (lambda: CustomFormat("e2m1", rounding="up"), "rounding='up' .* 'zero' or 'stochastic'"),
        (lambda: CustomFormat("e2m1", None).bits_per_value(), "row_length"),
        (lambda: fake_quantize(torch.ones(8), CustomFormat("e2m1", (2, 2))), r"block_size=\(2, 2\) .* an int, or None"),
        (lambda: torch.vmap(lambda x: fake_quantize(x, CustomFormat("e2m1", (2, 2))))(torch.ones(4, 8)), "is a tile"),
    ],
)
def test_bad_formats_name_the_field_and_what_it_accepts(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "pack",
    [
        lambda format, model: MXTensor.from_hp(model[0].weight, format),
        lambda format, model: MXConfig(elem_dtype=format),
        lambda format, model: MXConfig(activation_dtype=format),
        lambda format, model: mxquant.MXTrainingConfig(elem_dtype=format),
        lambda format, model: mxquant.MXTrainingConfig(forward=format),
        lambda format, model: mxquant.quantize_(model, format),
        lambda format, model: mxquant.quantize_(model, FqnToConfig({"0": format})),
        lambda format, model: mxquant.gptq_(model, format, [torch.ones(2, 32)]),
    ],
)
def test_an_attempt_to_pack_one_says_that_it_is_for_simulation(pack):
    with pytest.raises((TypeError, ValueError), match=r"for simulation only.* fake_quantize or simulate"):
        pack(CustomFormat("int4", 8), nn.Sequential(nn.Linear(32, 4)))
