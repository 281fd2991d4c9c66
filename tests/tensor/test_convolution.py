"""Convolutions with a packed weight, against torch's own on the dequantized weight."""

import contextlib
import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mxquant import Float8Config, MXConfig, MXTensor, fake_quantize

pytestmark = pytest.mark.filterwarnings("error:.*no packed form", "ignore:Using padding='same'")

INT8 = MXConfig(elem_dtype="int8")
NVFP4 = MXConfig(round_scales_to_power_of_2=False)
# Each config, and the one whose fake_quantize rounds as its activations are rounded.
CONFIGS = {
    MXConfig(): None,
    INT8: None,
    NVFP4: None,
    MXConfig(elem_dtype="fp6_e2m3", hadamard=True): None,
    Float8Config(): None,
    MXConfig(activation_dtype="int8"): INT8,
    MXConfig(activation_dtype="int8", hadamard=True): MXConfig(elem_dtype="int8", hadamard=True),
    MXConfig(round_scales_to_power_of_2=False, activation_dtype="fp4_e2m1"): NVFP4,
    Float8Config(quantize_activations=True): Float8Config(),
    Float8Config(granularity="tensor", quantize_activations=True): Float8Config(granularity="tensor"),
}
LAYERS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def pair(layer, config=INT8):
    """The layer with a packed weight, and a dense one with the same values."""
    packed, weight = copy.deepcopy(layer), MXTensor.from_hp(layer.weight, config, axis=1)
    packed.weight = nn.Parameter(weight, requires_grad=False)
    layer.weight = nn.Parameter(weight.dequantize(), requires_grad=False)
    return packed, layer


def assert_near(actual, expected, tolerance=2e-4):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()


def random_layer(rng, rank):
    def sizes(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    groups, padding = rng.choice([1, 1, 1, 2]), rng.choice([0, sizes(0, 1, 2), "same", "valid"])
    return LAYERS[rank](
        groups * rng.choice([32, 40, 64]),
        rng.choice([6, 96, 256] if rank < 3 else [6, 96]),
        rng.choice([1, sizes(1, 2, 3)]),
        stride=1 if padding == "same" else rng.choice([1, sizes(1, 2, 3)]),
        padding=padding,
        dilation=sizes(1, 1, 2),
        groups=groups,
        bias=rng.random() < 0.5,
        padding_mode=rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_any_convolution_matches_the_dense_one_with_its_gradients(config):
    rng = random.Random(str(config))
    for _ in range(16):
        rank = rng.choice([1, 2, 2, 3])
        packed, dense = pair(random_layer(rng, rank), config)
        batch = rng.choice([(), (1,), (2,)])
        x = torch.randn(*batch, dense.in_channels, *(rng.randint(5, 7) for _ in range(rank)))
        layout = torch.contiguous_format
        if batch and rank > 1 and rng.random() < 0.4:
            layout = CHANNELS_LAST[rank]
            x = x.contiguous(memory_format=layout) if rng.random() < 0.5 else x
            packed = packed.to(memory_format=layout) if x.is_contiguous() or rng.random() < 0.5 else packed
        x.requires_grad_()
        expected = dense(fake_quantize(x, CONFIGS[config], axis=len(batch)) if CONFIGS[config] else x)
        for mode in torch.no_grad, torch.inference_mode, contextlib.nullcontext:
            with mode():
                actual = packed(x)
            assert_near(actual, expected)
            if layout == torch.contiguous_format or dense.padding_mode == "zeros":  # Padding can change the format.
                assert actual.is_contiguous(memory_format=layout)
        grad = torch.randn_like(expected)
        gradients = [
            torch.autograd.grad(y, [x] if layer.bias is None else [x, layer.bias], grad)
            for y, layer in ((actual, packed), (expected, dense))
        ]
        for ours, theirs in zip(*gradients, strict=True):
            assert_near(ours, theirs)


@pytest.mark.parametrize("kernel", [1, 3])
def test_every_backend(device, kernel):
    packed, dense = pair(nn.Conv2d(64, 16, kernel, stride=2, padding=1), MXConfig())
    x = torch.randn(2, 64, 9, 9)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        assert_near(packed.to(device)(x.to(device)).cpu(), dense(x))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if MXTensor in types:
            return NotImplemented
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"stride": 2, "padding": 1}])
def test_pointwise_convolutions_multiply_the_packed_weight(options):
    packed, _ = pair(nn.Conv2d(48, 8, 1, **options))
    with Ops() as seen:
        packed(torch.randn(2, 48, 20, 20))
    assert "mxquant::linear" in seen.names
    assert not {"mxquant::dequantize", "aten::convolution"} & set(seen.names)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_dtypes_and_autocast(kernel, dtype):
    packed, dense = pair(nn.Conv2d(32, 8, kernel))
    x = torch.randn(2, 32, 6, 6, requires_grad=True)
    with torch.autocast("cpu", dtype):
        actual, expected = packed(x), dense(x)
        assert_near(F.conv2d(x, packed.weight, bias=packed.bias), expected, 1e-2)
    assert_near(actual, expected, 1e-2)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)), 1e-2)
    assert_near(packed.to(dtype)(x.to(dtype)), expected, 1e-2)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_dense_weight_outlives_the_call(compiled):
    packed, _ = pair(nn.Conv2d(32, 7, 3))
    run, saved = torch.compile(packed, backend="aot_eager_decomp_partition") if compiled else packed, []
    x = torch.randn(1, 32, 9, 9, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = run(x)
    alive = [t for t in gc.get_objects() if type(t) is torch.Tensor] + saved
    assert saved
    assert not [t for t in alive if type(t) is torch.Tensor and t.numel() == packed.weight.numel() and t.itemsize > 1]
    y.sum().backward()


def test_a_call_sees_new_values_of_the_weight():
    (packed, _), x = pair(nn.Conv2d(32, 8, 1, bias=False), NVFP4), torch.randn(1, 32, 2, 2)
    for change in lambda new: packed.weight.copy_(new), lambda new: setattr(packed.weight, "data", new):
        packed(x)
        other, dense = pair(nn.Conv2d(32, 8, 1, bias=False), NVFP4)
        change(other.weight.data)
        assert_near(packed(x), dense(x))


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_can_be_changed_in_place(grad_mode, layout):
    (packed, _), shift = pair(nn.Conv2d(32, 8, 1)), torch.ones(1, requires_grad=True)
    with torch.set_grad_enabled(grad_mode):
        y = packed(torch.randn(1, 32, 2, 2).contiguous(memory_format=layout))
    y.add_(shift).sum().backward()
    assert shift.grad == y.detach_().numel()


def small_network():
    layers = nn.Conv2d(32, 64, 1, stride=2), nn.Conv2d(64, 64, 3, padding="same"), nn.Conv2d(64, 8, 2, groups=2)
    return [nn.Sequential(*some) for some in zip(*map(pair, layers), strict=True)]


@pytest.mark.parametrize(
    ("compiler", "sizes"), [("aot_eager", [6, 9]), pytest.param("inductor", [6], marks=pytest.mark.slow)]
)
def test_compile(compiler, sizes):
    packed, dense = small_network()
    compiled = torch.compile(packed, backend=compiler, fullgraph=True)
    for size in sizes:  # A second size makes the graph dynamic.
        x = torch.randn(2, 32, size, size, requires_grad=True)
        actual, expected = compiled(x), dense(x)
        assert_near(actual, expected)
        assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)))


def test_export_with_any_batch_size():
    packed, dense = small_network()
    shapes = [{0: torch.export.Dim("batch", max=1000)}]
    program = torch.export.export(packed, (torch.randn(2, 32, 6, 6),), dynamic_shapes=shapes)
    x = torch.randn(20, 32, 6, 6)
    assert_near(program.module()(x), dense(x))
    assert_near(program.run_decompositions().module()(x), dense(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_trace():
    (packed, dense), x = small_network(), torch.randn(2, 32, 6, 6)
    assert_near(torch.jit.trace(packed, x[:1])(x), dense(x))
    assert_near(torch.jit.trace(packed, x[0])(x[1]), dense(x[1]))


def test_vmap_rounds_each_sample_under_its_own_scale():
    packed, _ = pair(nn.Conv1d(32, 8, 3), MXConfig(round_scales_to_power_of_2=False, activation_dtype="fp4_e2m1"))
    x = torch.randn(3, 32, 6) * torch.tensor([1, 7, 300]).view(3, 1, 1)
    for actual, sample in zip(torch.vmap(packed)(x), x, strict=True):
        assert_near(actual, packed(sample))


@pytest.mark.parametrize("kernel", [1, 3])
def test_empty_batches_and_bad_arguments_act_as_in_torch(kernel):
    packed, dense = pair(nn.Conv2d(32, 8, kernel, bias=False))
    x = torch.randn(1, 32, 4, 4)
    assert packed(x[:0]).shape == dense(x[:0]).shape
    bad = [(x[:, :31],), (x[0, 0],), (x[:, :, :0],), (x, torch.ones(3)), (x, None, 0), (x, None, 1, -1)]
    for first, *rest in [*bad, (x[:, :, :0], None, 1, 1), (x, None, (1, 1, 1))]:
        for layer in packed, dense:
            with pytest.raises(RuntimeError):
                F.conv2d(first, layer.weight, *rest)
    with pytest.raises(RuntimeError):
        F.conv1d(x, packed.weight)
    with pytest.raises(TypeError, match=r"the input has dtype torch\.float64"):
        packed(x.double())
