"""A write that changes no value changes no byte, and one that would mostly round away raises."""

import copy

import pytest
import torch
from helpers import assert_same_packed
from torch import nn
from torch.optim import swa_utils

from mxquant import Float8Config, MXConfig, MXTensor, quantize_

pytestmark = pytest.mark.filterwarnings("ignore:.*has no packed form")

NVFP4 = MXConfig(round_scales_to_power_of_2=False)
CONFIGS = [
    MXConfig(),
    NVFP4,
    MXConfig(round_scales_to_power_of_2=False, scale_rounding="search"),
    MXConfig(hadamard=True),
    MXConfig(elem_dtype="int8"),
    MXConfig(elem_dtype="fp8_e4m3"),
    Float8Config(),
]
DTYPES = [torch.float32, torch.bfloat16]
UPDATES = {
    "data +=": lambda w, delta: w.data.add_(delta),
    "out=": lambda w, delta: torch.add(w, delta, out=w),
    "lerp_": lambda w, delta: w.lerp_(w + 2 * delta, 0.5),
    "addmm_": lambda w, delta: w.addmm_(torch.eye(len(w)), delta),
    "foreach": lambda w, delta: torch._foreach_add_([w], [delta]),
    "flat view": lambda w, delta: w.view(-1).add_(delta.view(-1)),
    "copy_": lambda w, delta: w.copy_(w + delta),
    "setitem": lambda w, delta: w.view(-1).__setitem__(..., (w + delta).view(-1)),
}


def layer(config, dtype=torch.float32):
    quantize_(module := nn.Linear(128, 32, dtype=dtype), config)
    return module


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_is_mostly_kept_or_refused(config, name):
    original, dense = layer(config).weight, torch.randn(32, 128)
    before = original.dequantize()
    error = (MXTensor.from_hp(dense, config).dequantize() - dense).norm() / dense.norm()
    refused = []
    for size in 0.001, error / 5, 0.02, 2 * error, 1:
        weight, delta = copy.deepcopy(original), dense * (size * before.norm() / dense.norm())
        if name in ("copy_", "setitem") and error / 2 < size < error:
            continue  # A dense checkpoint is as far from the packed values, and must load.
        try:
            UPDATES[name](weight, delta)
        except NotImplementedError as refusal:
            assert "dequantize_" in str(refusal)
            assert_same_packed(weight.packed, original.packed)
            refused.append(size)
        else:
            assert ((weight.dequantize() - before) * delta).sum() > delta.square().sum() / 2
    assert refused[0] == 0.001 and max(refused) < 2 * error


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_weights_load_over_their_own_rounded_values(config, dtype):
    x = torch.randn(32, 128)
    outliers = x * (1 + 1000 * (torch.arange(128) % 16 == 0))
    for dense in (
        x,
        torch.rand_like(x) * 2 - 1,
        1 + x / 50,
        x**3,
        outliers,
        x * (x > 1),
        x[:1, :32],
        x.sign() * 0.0234,
        torch.full_like(x, 0.51),
    ):
        for newer in dense.to(dtype), (dense * (1 + 0.01 * torch.randn_like(dense))).to(dtype):
            t = MXTensor.from_hp(dense.to(dtype), config)
            expected = MXTensor.from_hp(newer, config).dequantize()
            torch.testing.assert_close(t.copy_(newer).dequantize(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
def test_a_write_that_changes_no_value_changes_no_byte(config, dtype):
    module = layer(config, dtype)
    weight, expected = module.weight, module.weight.clone().packed
    for write in (
        lambda: weight.mul_(1),
        lambda: weight.clamp_(-100, 100),
        lambda: weight[3:5].add_(0),
        lambda: weight[:, 1:9].sub_(0),
        lambda: weight.copy_(weight.dequantize(torch.float32)),
        lambda: module.load_state_dict({"weight": weight.dequantize().double()}, strict=False),
    ):
        write()
        assert_same_packed(weight.packed, expected)
    averages = {}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn()}, {"avg_fn": swa_utils.get_ema_avg_fn(0.9)}
    for options in averages:
        average = swa_utils.AveragedModel(module, **options)
        for _ in range(3):
            average.update_parameters(module)
        assert_same_packed(average.module.weight.packed, expected)


def test_a_part_of_a_jointly_scaled_weight_keeps_its_tensor_scale():
    x = torch.randn(64, 128)
    x[0, 0] = 50
    t = MXTensor.from_hp(x, NVFP4)[32:].clone()
    expected = t.clone().packed
    assert_same_packed(t.lerp_(t.clone(), 0.1).packed, expected)
    with pytest.raises(NotImplementedError, match="would undo most"):
        t.mul_(1.001)


def test_a_compiled_write_follows_the_same_rules():
    add = torch.compile(lambda t, x: t.add_(x).dequantize(), backend="aot_eager", fullgraph=True)
    t, x = MXTensor.from_hp(torch.randn(32, 128), MXConfig(hadamard=True)), torch.randn(32, 128)
    before = t.clone()
    add(t, 0 * x)
    with pytest.raises(NotImplementedError, match="would undo most"):
        add(t, x / 50)
    assert_same_packed(t.packed, before.packed)
    assert torch.equal(add(t, x), before.add_(x).dequantize())


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("shape, axis", [((300, 256), 1), ((4, 128, 96), 1)])
def test_a_large_copy_is_judged_as_a_small_one_is(config, shape, axis):
    x = torch.randn(shape)
    t = MXTensor.from_hp(x, config, axis=axis)
    expected, one_row = t.clone(), t.dequantize()
    one_row[1] += x[0] / 1000
    for edited in t.dequantize() + x.flip(0) / 1000, one_row:
        with pytest.raises(NotImplementedError, match="would undo most"):
            t.copy_(edited)
    assert_same_packed(t.copy_(t.dequantize()).packed, expected.packed)
    assert_same_packed(t.copy_(-x).copy_(x).copy_(x).packed, expected.packed)
