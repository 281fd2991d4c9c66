"""Calibrated, fixed tensor scales for NVFP4 activations."""

import copy
import dataclasses
import io

import pytest
import torch
from tiny_models import snapshot
from torch import nn

import mxquant
from mxquant import MXConfig, MXTensor, gptq_, interop, ops, quantize_, reference
from mxquant.formats import Format, Packed, parse_format

W4A4 = MXConfig(elem_dtype="nvfp4", activation_dtype="nvfp4")


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 8))


def calibrated(config=W4A4, size=1):
    gptq_(model := layers(), config, [size * torch.randn(128, 64)])
    return model


def scales(model):
    return [weight.activations.fixed_scale for weight in model.parameters() if isinstance(weight, MXTensor)]


@pytest.mark.parametrize("elem_dtype", ["fp4_e2m1", "int8"])
@pytest.mark.parametrize("hadamard", [False, True])
def test_every_backend_rounds_under_the_fixed_scale(backend, device, elem_dtype, hadamard):
    format = Format(elem_dtype, 16, "e4m3", "nearest", hadamard, fixed_scale=2.0**-9)
    x = torch.randn(20, 64) * torch.logspace(-6, 3, 20)[:, None]  # from below the scales' range to far above it
    expected = Packed.empty(x.shape, format, x.device)
    reference.cast(x, expected)
    assert expected.tensor_scale == 2.0**-9
    assert all(torch.equal(a.cpu(), b) for a, b in zip(ops.cast(x.to(device), format)[:3], expected, strict=False))
    weight = ops.cast(torch.randn(8, 64, device=device), dataclasses.replace(format, fixed_scale=None))
    product = ops.dequantize(expected, torch.float32) @ ops.dequantize(weight, torch.float32).cpu().T
    for rows in slice(None), slice(18, 19):
        result = ops.linear(x[rows].to(device), weight, None, format).cpu()
        assert ((result - product[rows]).norm(dim=1) <= 1e-3 * product[rows].norm(dim=1)).all()


def test_the_scale_covers_the_largest_input_twice():
    model, batches = layers(), [torch.randn(128, 64), torch.randn(128, 64)]
    batches[0][5, 7] = -100
    gptq_(model, W4A4, batches)
    assert scales(model)[0] == 2.0**-3  # the first power of two above 2 * 100 / (6 * 448)


def test_a_row_does_not_depend_on_its_batch():
    x = torch.randn(4, 64)
    other = torch.cat([x[:1], 7 * x[1:]])
    quantize_(dynamic := layers(), W4A4)
    assert not torch.equal(dynamic(x)[0], dynamic(other)[0])
    assert torch.equal((model := calibrated())(x)[0], model(other)[0])


def test_a_layer_that_no_batch_reaches_has_no_scale():
    model = layers()
    model[1].unused = nn.Linear(32, 8)
    with pytest.warns(UserWarning, match="no batch reached it"):
        gptq_(model, W4A4, [torch.randn(128, 64)])
    assert [scale is None for scale in scales(model)] == [False, True, False]


def test_a_convolution_gets_a_scale():
    gptq_(model := nn.Sequential(nn.Conv2d(32, 8, 3)), W4A4, [x := torch.randn(4, 32, 12, 12)], lambda *_: True)
    assert torch.equal(model(x)[0], model(torch.cat([x[:1], 7 * x[1:]]))[0])


def test_the_scales_are_stored_in_every_form(tmp_path):
    model, x = calibrated(), torch.randn(4, 64)
    mxquant.save(model, tmp_path / "model.safetensors")
    mxquant.load(from_file := layers(), tmp_path / "model.safetensors")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    torch.save(model, pickled := io.BytesIO())
    quantize_(dynamic := layers(), W4A4)
    filled = [(layers(), True), (dynamic, False), (calibrated(size=30), False)]
    for other, assign in filled:
        other(x)  # A layer keeps what it has prepared for its next call.
        other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True), assign=assign)
    copies = [from_file, copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    for other in *copies, *(other for other, _ in filled):
        assert snapshot(other) == snapshot(model) and torch.equal(other(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_a_copy_that_would_lose_the_scale_is_refused():
    model, other = calibrated(), calibrated(size=30)
    before = snapshot(model)
    with pytest.raises(ValueError, match="would lose its calibrated input scale"):
        model.state_dict()["0.weight"].copy_(other[0].weight)
    assert snapshot(model) == before


def test_torchao_rounds_inputs_under_the_same_scale():
    layer, x = calibrated()[0], 40 * torch.randn(4, 64)
    theirs = interop.to_torchao(layer.weight)
    rounded = type(theirs).to_nvfp4(x, per_tensor_scale=theirs.act_per_tensor_scale).dequantize()
    torch.testing.assert_close(layer(x), rounded @ theirs.dequantize().T + layer.bias, rtol=1e-3, atol=1e-3)
    assert interop.from_torchao(theirs).activations == layer.weight.activations


@pytest.mark.parametrize("spec", ["e4m3/nearest/fixed=0.0", "e4m3/nearest/fixed=nan", "e8m0/even/fixed=1.0"])
def test_a_bad_stored_scale_is_refused(spec):
    with pytest.raises(ValueError, match="tensor scale"):
        parse_format(f"fp4_e2m1/16/{spec}")
