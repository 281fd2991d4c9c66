"""Profilers, dispatch modes, torch.func and TorchScript, around packed layers and `fake_quantize`."""

import contextlib
import io

import pytest
import torch
from torch import nn
from torch.func import grad, jacfwd, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mxquant import Float8Config, MXConfig, dequantize_, fake_quantize, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)


class PassingMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


WATCHERS = {
    "profiler": torch.autograd.profiler.profile,
    "dispatch mode": PassingMode,
    "function mode": lambda: torch.device("cpu"),
}


def packed(config, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8, bias=False)).to(dtype)
    quantize_(model, config)
    return model


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("config", [MXConfig(), MXConfig(hadamard=True, activation_dtype="int8"), Float8Config()])
@pytest.mark.parametrize("dtype, rows", [(torch.float32, 3), (torch.bfloat16, 600)])
def test_checkpointing_gives_the_same_gradients_whichever_pass_is_watched(watcher, config, dtype, rows):
    model, x = packed(config, dtype), torch.randn(rows, 64, dtype=dtype, requires_grad=True)

    def gradients(around_forward=contextlib.nullcontext, around_backward=contextlib.nullcontext):
        with around_forward():
            loss = checkpoint(lambda x: model(x).tanh() @ model[2].weight, x, use_reentrant=False).square().sum()
        with around_backward():
            return torch.autograd.grad(loss, [x, model[0].bias])

    expected = gradients()
    torch.testing.assert_close(gradients(around_forward=WATCHERS[watcher]), expected, rtol=0, atol=0)
    torch.testing.assert_close(gradients(around_backward=WATCHERS[watcher]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("config", ["mxfp4", "nvfp4", Float8Config(), Float8Config(granularity="tensor")], ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_vmap_of_fake_quantize_gives_a_loops_result(config, axis):
    x = torch.randn(40, 3, 2, 48) * torch.tensor([0.01, 1, 70])[:, None, None]

    def rounded(sample):
        return fake_quantize(sample, config, axis=axis)

    for function in rounded, grad(lambda sample: rounded(sample).square().sum()), vmap(rounded, 1):
        assert torch.equal(vmap(function, 1)(x), torch.stack([function(sample) for sample in x.unbind(1)]))
    assert torch.equal(jvp(rounded, (x,), (2 * x,))[1], 2 * x)
    assert torch.equal(jacfwd(rounded)(x[0, 0, 0]), torch.eye(48))


def test_stochastic_rounding_follows_vmaps_randomness():
    def rounded(sample):
        return fake_quantize(sample, MXConfig(stochastic_casting=True))

    x = torch.randn(256).expand(2, -1)
    assert not torch.equal(*vmap(rounded, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness='different'"):
        vmap(rounded)(x)


@pytest.mark.parametrize(
    "config",
    [
        MXConfig(round_scales_to_power_of_2=False, activation_dtype="fp4_e2m1"),
        Float8Config(granularity="tensor", quantize_activations=True),
        MXConfig(activation_dtype="fp4_e2m1"),
    ],
)
def test_samples_under_vmap_do_not_share_an_activation_scale(config):
    layer, x = packed(config)[0], torch.randn(3, 2, 64) * torch.tensor([0.3, 1, 7])[:, None, None]
    for function in layer, grad(lambda sample: layer(sample).square().sum()):
        torch.testing.assert_close(vmap(function)(x), torch.stack([function(row) for row in x]), rtol=0, atol=2e-3)
    torch.testing.assert_close(vmap(layer)(x)[0], layer(x[0]), rtol=0, atol=1e-5)


SCRIPTS = {
    "trace": lambda model, x: torch.jit.trace(model, x),
    "script": lambda model, x: torch.jit.script(model),
    "freeze": lambda model, x: torch.jit.freeze(torch.jit.trace(model.eval(), x)),
    "function": lambda model, x: torch.jit.trace(lambda x: model(x), x),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.")
@pytest.mark.parametrize("how", SCRIPTS)
def test_torchscript_runs_a_packed_model_but_refuses_to_save_it(how, tmp_path):
    model, x = packed(NVFP4).requires_grad_(False), torch.randn(3, 64)
    script = SCRIPTS[how](model, torch.zeros(3, 64))
    torch.testing.assert_close(script(x), model(x), rtol=0, atol=1e-3)
    for target in io.BytesIO(), str(tmp_path / "script.pt"):
        with pytest.raises(TypeError, match=r"torch\.jit\.save cannot store an MXTensor"):
            torch.jit.save(script, target)
    dequantize_(model)
    torch.jit.save(SCRIPTS[how](model, x), str(tmp_path / "script.pt"))
    torch.testing.assert_close(torch.jit.load(str(tmp_path / "script.pt"))(x), model(x))
