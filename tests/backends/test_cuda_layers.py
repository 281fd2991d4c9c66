"""The Python around the CUDA products: prepared layers, FP8 matmul, and experts with many rows."""

import copy

import cuda_host
import pytest
import torch
from helpers import Recorder, by_reference, moved, relative_error

import mxquant
from mxquant import Float8Config, MXConfig, _torch_private, backends, ops
from mxquant.formats import Format

pytestmark = pytest.mark.parametrize("backend", cuda_host.BACKENDS, indirect=True)


def packed_layer(config, device, inputs=96, outputs=48, dtype=torch.bfloat16):
    layer = torch.nn.Linear(inputs, outputs, dtype=dtype, device=device)
    mxquant.quantize_(layer, config)
    return layer


def expected_of(layer, x):
    """On the CPU, in float32."""
    weight = layer.weight
    operands = x.detach().cpu().float(), moved(weight.packed, "cpu"), layer.bias.detach().cpu().float()
    return by_reference(ops.linear, *operands, weight.activations)


@pytest.mark.parametrize("config", [MXConfig(), MXConfig(hadamard=True), MXConfig(activation_dtype="int8")], ids=str)
@pytest.mark.parametrize("shape", [(), (3,), (2, 20), (600,)], ids=str)
def test_a_layer_gives_the_ops_result_without_the_op(backend, device, monkeypatch, config, shape):
    layer, x = packed_layer(config, device), torch.randn(*shape, 192, device=device).bfloat16()[..., ::2]
    expected = ops.linear(x, layer.weight.packed, layer.bias.detach(), layer.weight.activations)
    with monkeypatch.context() as patch:
        patch.delattr(ops, "linear")
        out = layer(x.requires_grad_())
    assert torch.equal(out, expected) and relative_error(out.detach(), expected_of(layer, x)) < 0.01
    out.sum().backward()
    assert relative_error(x.grad, layer.weight.dequantize().sum(0).cpu().expand_as(x)) < 0.01


def test_a_layer_follows_its_weight_and_its_backend(backend, device):
    layer, x = packed_layer(MXConfig(), device), torch.randn(2, 96, device=device).bfloat16()
    layer(x)
    layer.weight.qdata.data = layer.weight.qdata.flip(0)
    assert relative_error(layer(x).detach(), expected_of(layer, x)) < 0.01
    with backends.use(backends.REFERENCE):
        assert torch.equal(layer(x), ops.linear(x, layer.weight.packed, layer.bias.detach()))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    for wrong in (x[:, :64], *([x.cpu()] if device.type == "cuda" else [])):
        with pytest.raises(ValueError, match="the input"):
            layer(wrong)


@pytest.fixture
def fp8_calls(backend, device, monkeypatch):
    """The calls of torch's FP8 matmul. Beside the host build, that is torch's implementation for the CPU."""
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 tensor cores")
    if device.type == "cpu":
        monkeypatch.setattr(backend, "float8_matmul", True)
    calls, real = [], _torch_private.scaled_mm
    monkeypatch.setattr(_torch_private, "scaled_mm", lambda *args, **out: calls.append(args) or real(*args, **out))
    return calls


@pytest.mark.parametrize("granularity", ["row", "tensor"])
@pytest.mark.parametrize("shape", [(), (2, 9), (300,)], ids=str)
def test_float8_activations_go_to_the_fp8_matmul(fp8_calls, device, granularity, shape):
    layer = packed_layer(Float8Config(granularity=granularity, quantize_activations=True), device)
    x = (torch.randn(*shape, 96) * 10 ** torch.randn(*shape, 1)).bfloat16().to(device)
    assert relative_error(layer(x).detach(), expected_of(layer, x)) < 2**-8
    ((rounded, weight, *_),) = fp8_calls
    assert weight.data_ptr() == layer.weight.qdata.data_ptr() and weight.stride() == (1, 96) and rounded.is_contiguous()


def test_the_fp8_matmul_keeps_nan_to_its_row(fp8_calls, device):
    layer, x = packed_layer(Float8Config(quantize_activations=True), device), torch.randn(5, 96).bfloat16()
    x[1, 7], x[3] = torch.inf, 0
    assert layer(x.to(device)).isnan().sum(1).tolist() == [0, 48, 0, 0, 0] and fp8_calls


@pytest.mark.parametrize(
    ("elem", "changes"),
    [
        ("fp8_e5m2", {}),
        *(("fp8_e4m3", change) for change in ({"inputs": 80}, {"outputs": 40}, {"dtype": torch.float32})),
    ],
    ids=str,
)
def test_what_the_fp8_matmul_cannot_take_is_multiplied_in_the_inputs_dtype(fp8_calls, device, elem, changes):
    layer = packed_layer(Float8Config(elem_dtype=elem, quantize_activations=True), device, **changes)
    x = torch.randn(5, layer.in_features).to(layer.bias)
    assert relative_error(layer(x).detach(), expected_of(layer, x)) < 0.01 and not fp8_calls


@pytest.mark.parametrize("along_blocks", [True, False], ids=["forward", "backward"])
@pytest.mark.parametrize("ends", [[300, 300, 1190], None], ids=["offsets", "batch"])
@pytest.mark.parametrize("format", [Format(), Format("fp4_e2m1", 16, "e4m3", "nearest", rowwise=True)], ids=str)
def test_experts_with_many_rows_go_to_torch(backend, device, monkeypatch, format, ends, along_blocks):
    if device.type == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped kernel for this GPU")
    stack, ends = by_reference(ops.cast, torch.randn(3, 136, 64), format), ends and torch.tensor(ends)
    x = torch.randn(*((3, 390) if ends is None else (1200,)), 64 if along_blocks else 136).bfloat16()
    expected = by_reference(ops.grouped, x.float(), stack, ends, along_blocks, None)
    for tiles in (1, 2):
        with Recorder() as recorder:
            offsets = None if ends is None else ends.to(device)
            actual = ops.experts._run(x.to(device), moved(stack, device), offsets, along_blocks, None)
        called = [func.overloadpacket.__name__ for func, _ in recorder.calls]
        assert called.count("bmm" if ends is None else "_grouped_mm") == called.count("dequantize") == tiles
        assert relative_error(actual, expected) < 0.01 and (ends is None or not actual[1190:].any())
        monkeypatch.setattr(ops.experts, "_tile_size", lambda x: 1)
