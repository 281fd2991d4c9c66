"""The accuracy tools, convolutions and simulation on a GPU. The models are plain torch, so that compute-sanitizer can
run these quickly. The host build runs them too."""

import contextlib
import copy
import functools

import cuda_host
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, relative_error
from tiny_models import packed, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxquant
from mxquant import Float8Config, MXConfig

pytestmark = pytest.mark.parametrize("backend", cuda_host.BACKENDS, indirect=True)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
NVFP4 = MXConfig(round_scales_to_power_of_2=False)


def network(device, dtype):
    """The model, and batches whose features are correlated, which calibration can use."""
    model = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 32)).to(device, dtype)
    mixing = torch.randn(64, 64) * torch.logspace(0, -2, 64).unsqueeze(1)
    return model, [(torch.randn(48, 64) @ mixing).to(device, dtype) for _ in range(4)]


def quantized(model, config, **options):
    mxquant.quantize_(model := copy.deepcopy(model), config, **options)
    return model


@torch.no_grad()
def error(model, dense, batches):
    return relative_error(model(torch.cat(batches)), dense(torch.cat(batches)).cpu())


@each_dtype
@pytest.mark.parametrize("config", [MXConfig(), NVFP4, MXConfig(hadamard=True), Float8Config()], ids=str)
def test_gptq_beats_rounding(backend, device, dtype, config):
    dense, batches = network(device, dtype)
    mxquant.gptq_(solved := copy.deepcopy(dense), config, batches)
    assert {weight.device.type for weight in packed(solved).values()} == {device.type}
    assert error(solved, dense, batches) < error(quantized(dense, config), dense, batches)


@each_dtype
def test_more_bits_give_chosen_formats_less_error(backend, device, dtype):
    dense, batches = network(device, dtype)
    few, many = (quantized(dense, mxquant.choose_formats(dense, batches, bits=bits)) for bits in (4.6, 7))
    assert error(many, dense, batches) < error(few, dense, batches) < 0.3


@each_dtype
def test_distilling_lowers_the_error(backend, device, dtype):
    dense, batches = network(device, dtype)
    before = error(model := quantized(dense, MXConfig()), dense, batches)
    mxquant.distill_(model, dense, batches, steps=4)
    assert error(model, dense, batches) < before


@each_dtype
@pytest.mark.parametrize("config", [MXConfig(), NVFP4, MXConfig(activation_dtype="int8")], ids=str)
@pytest.mark.parametrize(("rank", "size", "groups"), [(1, 5, 1), (2, 3, 2), (2, 12, 1), (3, 3, 1)])
def test_convolutions_give_the_cpus_results(backend, device, dtype, config, rank, size, groups):
    layer = getattr(nn, f"Conv{rank}d")(64, 32, 3, padding=1, groups=groups, dtype=dtype)
    x, results = torch.randn(2, 64, *[size] * rank, dtype=dtype), []
    for where in ("cpu", device):
        model = quantized(layer.to(where), config, filter_fn=lambda *_: True)
        out = model(inputs := x.to(where, copy=True).requires_grad_())
        out.square().sum().backward()
        results.append((out.detach(), inputs.grad, snapshot(model.cpu())))
    (*expected, stored), (*actual, stored_here) = results
    assert stored_here == stored and all(relative_error(*pair) < 0.02 for pair in zip(actual, expected, strict=True))


CUSTOM = {
    "e3m1": lambda: mxquant.CustomFormat("e3m1"),
    "tiles": lambda: mxquant.CustomFormat("e2m1", block_size=(16, 16), scale_dtype="e4m3"),
    "int5 rows": lambda: mxquant.CustomFormat("int5", block_size=None, scale_dtype="float16", rounding="away"),
    "nvfp4": lambda: "nvfp4",
}


@each_dtype
@pytest.mark.parametrize("name", CUSTOM)
def test_fake_quantize_gives_the_cpus_bits(backend, device, dtype, name):
    x, format = (torch.randn(48, 80) * 10 ** torch.randn(48, 1)).to(dtype), CUSTOM[name]()
    for axis in (0, -1):
        assert_same_bits(*(mxquant.fake_quantize(x.to(where), format, axis=axis) for where in (device, "cpu")))


def test_stochastic_custom_formats_are_unbiased(backend, device):
    x, format = torch.randn(32).to(device), mxquant.CustomFormat("e2m1", scale_rounding="rceil", rounding="stochastic")
    for generator in (None, torch.Generator(), torch.Generator(device)):
        assert (
            relative_error(mxquant.fake_quantize(x.expand(2000, -1), format, generator=generator).mean(0), x.cpu())
            < 0.02
        )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.inner, self.outer = nn.Conv1d(32, 32, 1), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        heads = self.inner(self.convolution(x)).unsqueeze(1).chunk(3, -1)
        return self.outer(F.scaled_dot_product_attention(*heads, is_causal=True))


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("format", ["mxfp8", "e3m1"])
def test_simulate_gives_the_cpus_results(backend, device, format, checkpointed):
    """On a GPU the backward pass runs in another thread."""
    format, dense, x, results = CUSTOM.get(format, lambda: format)(), Attention(), torch.randn(2, 32, 32), []
    for where, rounding in (("cpu", None), ("cpu", format), (device, format)):
        model = copy.deepcopy(dense).to(where)
        forward = functools.partial(checkpoint, model, use_reentrant=False) if checkpointed else model
        with mxquant.simulate(model, *[rounding] * 4) if rounding else contextlib.nullcontext():
            (out := forward(x.to(where))).square().sum().backward()
        results.append((out.detach(), model.inner.weight.grad))
    for unrounded, expected, actual in zip(*results, strict=True):
        assert relative_error(actual, expected) < relative_error(unrounded, expected) / 2


@pytest.mark.parametrize("name", ["MXTrainingConfig", "NVFP4TrainingConfig"])
def test_training_recipes_learn(backend, device, name):
    dense, batches = network(device, torch.float32)
    model, target, losses = quantized(dense, getattr(mxquant, name)()), batches[0][:, :32].sign(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(12):
        with torch.autocast(device.type, torch.bfloat16):
            losses.append(F.mse_loss(model(batches[0]).float(), target))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
