"""A layer call that needs no gradient skips the dispatcher, unless something could tell."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Recorder, relative_error
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from mxquant import MXConfig, MXTensor, ops, quantize_


@pytest.fixture
def layer():
    quantize_(layer := nn.Linear(64, 24), MXConfig())
    return layer.requires_grad_(False)


@pytest.fixture
def x():
    return torch.randn(5, 64)


def test_a_plain_call_gives_the_ops_result_without_it(layer, x, monkeypatch):
    wanted = ops.linear(x, layer.weight.packed, layer.bias)
    monkeypatch.delattr(ops, "linear")
    assert torch.equal(layer(x), wanted)


def test_the_profiler_sees_the_op(layer, x):
    with torch.profiler.profile() as profile:
        layer(x)
    assert "mxquant::linear" in {event.name for event in profile.events()}


def test_a_dispatch_mode_sees_the_op(layer, x):
    with Recorder() as recorder:
        layer(x)
    assert recorder.calls == [(torch.ops.mxquant.linear.default, False)]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        lambda function, x: torch.jit.trace(function, x, check_trace=False),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
def test_a_trace_holds_the_product(layer, x, trace):
    assert torch.equal(trace(lambda x: layer(x), torch.zeros(5, 64))(x), layer(x))


@pytest.mark.parametrize("special", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape)])
def test_operands_whose_memory_is_not_their_values(layer, x, special):
    bias = special(layer.bias.data)
    assert torch.equal(layer(special(x)), layer(special(x).clone()))
    assert torch.equal(F.linear(x, layer.weight, bias), F.linear(x, layer.weight, bias.clone()))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.copy_(torch.randn(24, 64)),
        lambda weight: setattr(weight, "data", MXTensor.from_hp(torch.randn(24, 64), "int8")),
        lambda weight: setattr(weight, "data", MXTensor(weight.qdata, weight.scale, "fp4_e3m0")),
        lambda weight: setattr(weight.qdata, "data", weight.qdata ^ 0x88),
        lambda weight: weight.qdata.share_memory_().bitwise_xor_(0x88),
    ],
)
def test_a_weight_that_changes_between_calls(layer, x, change):
    before = layer(x)
    change(layer.weight)
    assert torch.equal(layer(x), ops.linear(x, layer.weight.packed, layer.bias)) and not torch.equal(layer(x), before)


def test_gradients_of_two_orders(layer):
    x, bias, gradients = torch.randn(2, 3, 64, requires_grad=True), layer.bias.requires_grad_(), []
    for weight in layer.weight, layer.weight.dequantize():
        first = torch.autograd.grad(F.linear(x, weight, bias).relu_().square().sum(), (x, bias), create_graph=True)
        gradients.append([*first, *torch.autograd.grad(first[0].square().sum(), x)])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_a_write_between_forward_and_backward_is_an_error(layer, x):
    out = layer(x.requires_grad_())
    layer.weight.copy_(torch.randn(24, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("config", "amx", "first"),
    [
        (MXConfig(), False, 256),
        (MXConfig(), True, 64),
        (MXConfig(elem_dtype="fp8_e4m3"), False, 64),
        (MXConfig(round_scales_to_power_of_2=False), True, 64),
        (MXConfig(elem_dtype="int8", round_scales_to_power_of_2=False), True, None),  # not exact in bfloat16
    ],
)
def test_long_bfloat16_prompts_use_torchs_matmul_where_the_cpu_has_dot_products(monkeypatch, config, amx, first, bias):
    monkeypatch.setattr(ops.products, "HAS_BFLOAT16_DOT", True)
    monkeypatch.setattr(ops.products, "HAS_AMX", amx)
    monkeypatch.setattr(ops.products, "_CPU_BFLOAT16_TILE", 1000)
    tiles, dense_tiles = [], ops.products._dense_tiles
    monkeypatch.setattr(ops.products, "_dense_tiles", lambda *args: tiles.append(args[1]) or dense_tiles(*args))
    quantize_(layer := nn.Linear(64, 24, bias, dtype=torch.bfloat16).requires_grad_(False), config)
    weight = ops.dequantize(layer.weight.packed, torch.float32).double()
    for rows in (first - 1, first) if first else (300,):
        x = torch.randn(rows, 64).bfloat16()
        out, exact = layer(x), F.linear(x.double(), weight, layer.bias.double() if bias else None)
        assert tiles == [torch.bfloat16] * (rows == first)
        assert relative_error(out, exact) < relative_error(exact.bfloat16(), exact) + 1e-4
