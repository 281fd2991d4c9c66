"""What the shared numeric suite does not aim at: the seams of the CUDA casts. It runs on the host build and a GPU."""

import copy
import itertools
import os

import cuda_host
import pytest
import torch
from helpers import (
    assert_same_bits,
    assert_same_packed,
    by_reference,
    every_value,
    guarded,
    moved,
    relative_error,
    seeded_cast,
    wild,
)

import mxquant
from mxquant import ops, reference
from mxquant.backends import self_check
from mxquant.formats import DENSE_DTYPES, ELEMENTS, SCALE_RULES, Format, Packed

pytestmark = pytest.mark.parametrize("backend", cuda_host.BACKENDS, indirect=True)

NVFP4 = Format("fp4_e2m1", 16, "e4m3", "nearest")


@pytest.fixture
def check(backend, device):
    def run(x, format, stochastic=False, first_index=0, dense_shift=0, packed_shift=0):
        seed, expected = torch.randint(-(2**63), 2**63 - 1, ()), Packed.empty(x.shape, format, "cpu")
        reference.cast(x, expected, stochastic, seed, None, first_index)
        (qdata, scale), intact = zip(*(guarded(~part, device, packed_shift) for part in expected[:2]), strict=True)
        tensor_scale = None if expected.tensor_scale is None else torch.tensor(1e9, device=device)
        actual = Packed(qdata, scale, tensor_scale, format, expected.length)
        dense, dense_intact = guarded(x, device, dense_shift)
        backend.cast(dense, actual, stochastic, seed.to(device), None, first_index)
        assert_same_packed(actual, expected)
        backend.dequantize(actual, dense.fill_(7))
        assert_same_bits(dense, by_reference(ops.dequantize, expected, x.dtype))
        assert all(untouched() for untouched in (*intact, dense_intact))

    return run


def test_the_self_check_passes_and_draws_no_random_numbers(backend, device):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type), torch.device("meta"):
        assert self_check.first_fault(backend, device) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_the_self_check_allows_for_a_cpu_that_flushes_subnormals(backend, device, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    torch.set_flush_denormal(True)
    assert self_check.first_fault(backend.basic(), device) is None


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("largest", [2.0**-133, 2.0**-126, 1.99 * 2.0**-110, 6.0, 7.97, 3.38e38])
def test_the_main_path_on_every_value_below_a_maximum(check, largest, stochastic):
    values = every_value(torch.bfloat16)
    values = values[values.abs() <= largest]
    # 31 is odd, so values meet every place in a block.
    x = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    check(torch.nn.functional.pad(x, (1, 0), value=largest), Format(), stochastic)


@pytest.mark.parametrize(
    ("format", "dtype"), [(Format(), torch.bfloat16), (Format(), torch.float16), (NVFP4, torch.float16)], ids=str
)
def test_the_fast_casts_round_remainders_as_the_reference_does(backend, device, format, dtype):
    """A remainder that is off by one changes a code once in 65,536 draws, so each value is given noise at its edge."""
    seed = torch.tensor(77)
    x = (2**16 - reference.element_noise(seed, torch.arange(2**19)).view(-1, 32) - 0.5) * 2.0**-17
    x[:, ::16] = 6
    for nudge in (0, -1, 1):
        near = (x.to(dtype).view(torch.int16) + nudge).view(dtype)
        expected, actual = (Packed.empty(x.shape, format, where) for where in ("cpu", device))
        reference.cast(near, expected, True, seed)
        backend.cast(near.to(device), actual, True, seed.to(device))
        assert_same_packed(actual, expected)


@pytest.mark.parametrize("blocks", [1, 7, 8, 31, 32, 33, 255, 256, 257, 800])
def test_the_main_path_ends_anywhere(check, blocks):
    for stochastic, rule in enumerate(SCALE_RULES):
        check(wild(blocks, 32, torch.bfloat16), Format(scale_rounding=rule), bool(stochastic % 2), 2**33 - 64)


@pytest.mark.parametrize("elem", ["fp4_e2m1", "fp6_e2m3", "int8"])
def test_every_alignment(check, elem):
    for dtype in DENSE_DTYPES:
        for dense_shift, packed_shift in [(0, 1), (0, 2), (0, 4), (0, 8), (dtype.itemsize, 0), (8, 0)]:
            check(wild(9, 64, dtype), Format(elem), False, 0, dense_shift, packed_shift)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["tiled", "general"])
def test_the_tensor_scale_sees_every_block(check, dtype):
    for place in [*range(0, 17 * 4096, 4096 + 255), -1]:
        x = torch.randn(17 * 4096).to(dtype)
        x[place] = 1000
        check(x, NVFP4)


def tiled_formats(elem):
    return Format(elem, scale_rounding="rceil"), Format(elem, hadamard=True), Format(elem, 16, "e4m3", "nearest")


@pytest.mark.parametrize("pieces", [2, 30, 34, 254, 256, 258, 515])
def test_the_tiled_path_ends_anywhere(check, pieces):
    for i, elem in enumerate(["fp4_e3m0", "fp6_e2m3", "int8"]):
        for j, format in enumerate(tiled_formats(elem)):
            check(wild(pieces, 32, DENSE_DTYPES[1 + (i + j) % 2]), format, pieces % 4 == 0, 2**33 - 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("elem", ELEMENTS)
def test_the_tiled_kernels_on_every_kind(check, elem, dtype):
    extremes = torch.tensor([[torch.finfo(dtype).max], [torch.finfo(dtype).tiny / 8]]) * torch.randn(2, 128).sign()
    extremes[0, :32] = extremes[0, 0]
    for format, stochastic in itertools.product(tiled_formats(elem), (False, True)):
        check(torch.cat([wild(24, 128, dtype), extremes.to(dtype)]), format, stochastic)
        check(torch.randn(8, 128).to(dtype), format, stochastic)
    check(torch.randn(8, 128).to(dtype), Format(elem, 16, "e4m3", "ceil"), True, 2**33 - 16)


@pytest.mark.parametrize("shape", [(1, 32, 32), (1, 128, 64), (3, 160, 72), (2, 384, 136), (1, 1152, 40)], ids=str)
def test_the_tiled_path_along_columns_ends_anywhere(backend, device, shape):
    outer, length, inner = shape
    formats = [format for elem in ("fp4_e2m1", "fp6_e2m3", "int8") for format in tiled_formats(elem)]
    for i, format in enumerate([*formats, Format(block_size=128), Format("fp8_e4m3", 32, "row", "nearest")]):
        x = wild(outer * inner, length, DENSE_DTYPES[1 + i % 2]).view(outer, inner, length)
        expected = by_reference(seeded_cast, x, format, inner % 64 != 0)
        columns, intact = guarded(x.mT.contiguous(), device)
        assert_same_packed(actual := seeded_cast(columns.mT, format, inner % 64 != 0), expected)
        backend.dequantize(actual, columns.fill_(7).mT)
        assert_same_bits(columns.mT, by_reference(ops.dequantize, expected, x.dtype), format.spec)
        assert intact()


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_tiled_path_takes_larger_blocks(check, size):
    for stochastic, (elem, rows) in enumerate([("fp4_e2m1", 35), ("fp6_e3m2", 3), ("int8", 1)]):
        check(wild(rows, 256, DENSE_DTYPES[1 + stochastic % 2]), Format(elem, size), bool(stochastic % 2))


@pytest.mark.parametrize("format", [NVFP4, Format(hadamard=True)], ids=lambda format: format.spec)
def test_the_e2m1_kernels_on_ties_and_in_bulk(check, format):
    ties = torch.arange(-32, 32).view(2, 32) / 4
    for stochastic in (False, True):
        check(
            torch.cat([ties, torch.eye(32) * 2**0.5, torch.randint(-8, 9, (2000, 32))]).bfloat16(), format, stochastic
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("granularity", ["row", "tensor"])
def test_the_row_cast_finds_the_scales_and_divides_exactly(backend, device, granularity, dtype):
    values = every_value(dtype)
    values = values[values.isfinite()]
    # Each row has every value up to a maximum of its own, and is longer than a thread block holds.
    maxima = torch.tensor([[torch.finfo(dtype).tiny * 3], [0.1], [1.9921875], [448], [torch.finfo(dtype).max]]).to(
        dtype
    )
    inputs = values.where(values.abs() <= maxima, 0), wild(261, 96, dtype), torch.zeros(2, 1, 32, dtype=dtype)
    for x, (elem, rule) in itertools.product(inputs, [("fp8_e4m3", "nearest"), ("fp8_e5m2", "rceil")]):
        format = Format(elem, 32, granularity, rule)
        expected, actual = by_reference(ops.cast, x, format), Packed.empty(x.shape, format, device)
        assert backend.cast_rows(x.to(device), actual)
        assert_same_packed(actual, expected)
        assert_same_bits(ops.dequantize(actual, dtype), by_reference(ops.dequantize, expected, dtype))


def test_the_tiled_dequantize_finds_each_rows_tensor_scale(backend, device):
    packed = by_reference(ops.cast, torch.randn(90, 96), NVFP4).as_rowwise()
    packed.tensor_scale.mul_(10 ** torch.linspace(-6, 6, 90).unsqueeze(1))
    expected = by_reference(ops.dequantize, packed, torch.float16)
    assert_same_bits(ops.dequantize(moved(packed, device), torch.float16), expected)


def test_the_tiled_cast_takes_signs_before_it_rotates(backend, device):
    x, signs, format = wild(9, 64, torch.bfloat16), torch.randn(32).sign(), Format(hadamard=True)
    for stochastic in (False, True):
        expected = by_reference(seeded_cast, x, format, stochastic, signs)
        assert_same_packed(seeded_cast(x.to(device), format, stochastic, signs.to(device)), expected)


def test_the_tiled_cast_keeps_a_power_of_two_under_the_least_noise(backend, device):
    """e5m2's 2^15 is the one value that comes out of the short way a unit too small."""
    seed, x = torch.tensor(77), torch.full((2**13, 32), 2.0**15, dtype=torch.float16)
    assert (reference.element_noise(seed, torch.arange(x.numel())) == 0).any()
    packed = ops.cast(x.to(device), Format("fp8_e5m2"), True, seed=seed.to(device))
    assert packed.qdata.unique().tolist() == [0x78]


@pytest.mark.parametrize("elem", ELEMENTS)
def test_the_tiled_dequantize_on_every_code_under_every_scale(backend, device, elem):
    bits = ELEMENTS[elem].bits
    qdata = reference.pack((torch.arange(256) % 2**bits).to(torch.uint8), bits).expand(256, -1).contiguous()
    for format in (*tiled_formats(elem), Format(elem, 16, "e4m3", "nearest", reciprocal=True)):
        scale = (torch.arange(256).unsqueeze(1) + torch.arange(256 // format.block_size) % 2).to(torch.uint8)
        packed = Packed(qdata, scale, torch.tensor(0.3) if format.scale_type == "e4m3" else None, format, 256)
        for dtype in (torch.bfloat16, torch.float16):
            expected = by_reference(ops.dequantize, packed, dtype)
            assert_same_bits(ops.dequantize(moved(packed, device), dtype), expected, format.spec)


@pytest.mark.parametrize("blocks", [1, 15, 16, 17, 129])
def test_float32_output_ends_anywhere(check, blocks):
    for size in (16, 32, 256):
        check(wild(blocks, size), Format(block_size=size))


@pytest.mark.slow
def test_torch_compile(backend, device):
    layer = torch.nn.Linear(256, 40, device=device, dtype=torch.bfloat16)
    mxquant.quantize_(layer, mxquant.MXConfig())

    def step(x):
        return layer(x * 2), ops.dequantize(ops.cast(x, Format(scale_rounding="rceil"), True), x.dtype)

    torch._dynamo.reset()
    on_gpu = device.type == "cuda"
    for options in [{}, {"mode": "reduce-overhead"}] if on_gpu else [{"backend": "aot_eager"}]:
        compiled, x = torch.compile(step, fullgraph=True, **options), torch.randn(4, 256, device=device).bfloat16()
        with torch.no_grad():
            results = [[part.clone() for part in compiled(x)] for _ in range(4)]
            assert torch.equal(results[-1][0], step(x)[0])
        assert not torch.equal(results[-1][1], results[-2][1])
        assert relative_error(results[-1][1], x.cpu()) < 0.25


def assert_decodes_as_its_dequantized_twin(model, device):
    model = model.to(device).eval()
    mxquant.quantize_(model, mxquant.MXConfig())
    twin = copy.deepcopy(model)
    mxquant.dequantize_(twin)
    # The prompt takes another kernel than the tokens after it.
    prompt = torch.arange(100, 112, device=device).unsqueeze(0)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt, max_new_tokens=4, min_new_tokens=4, **settings)
    with torch.no_grad():
        expected = twin.float()(output.sequences).logits[:, 11:-1].cpu()
    assert relative_error(torch.stack(output.logits, 1), expected) < (0.1 if model.dtype == torch.bfloat16 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["main", "general"])
def test_a_llama_with_random_weights(backend, device, oracle, dtype):
    transformers = oracle("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=192, intermediate_size=512, num_hidden_layers=2, num_attention_heads=3
    )
    assert_decodes_as_its_dequantized_twin(transformers.LlamaForCausalLM(config).to(dtype), device)


@pytest.mark.slow
def test_a_pretrained_model(backend, device, oracle, missing):
    name = os.environ.get("MXQUANT_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    fewer = {"num_hidden_layers": 2} if device.type == "cpu" else {}
    try:
        model = oracle("transformers").AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **fewer)
    except OSError as error:
        missing(f"{name} is not at hand; MXQUANT_TEST_MODEL can name another model or a folder: {error}")
    assert_decodes_as_its_dequantized_twin(model, device)
