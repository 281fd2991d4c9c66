"""The accuracy tools leave the caller's batches and dense model alone, and two models never write to one object."""

import collections
import copy
import dataclasses
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from helpers import relative_error
from tiny_models import IDS, snapshot, tiny
from torch import nn

from mxquant import MXConfig, choose_formats, compare, distill_, gptq_, quantize_
from mxquant.accuracy import isolation


def packed(model, shared=()):
    model = copy.deepcopy(model, {id(x): x for x in shared})
    quantize_(model, MXConfig())
    return model


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))


def true_error(dense, model, x):
    with torch.no_grad():
        return pytest.approx(relative_error(copy.deepcopy(model)(x).clone(), copy.deepcopy(dense)(x)), rel=1e-3)


TOOLS = {
    "compare": lambda dense, batches: compare(dense, packed(dense), batches),
    "choose_formats": lambda dense, batches: choose_formats(dense, batches, bits=6),
    "distill_": lambda dense, batches: distill_(packed(dense), dense, batches, held_out=batches, steps=1),
    "gptq_": lambda dense, batches: gptq_(dense, MXConfig(), batches),
}


@dataclasses.dataclass(slots=True)
class Features:
    x: torch.Tensor
    y: torch.Tensor | None = None


class WritesToItsInput(nn.Sequential):
    def forward(self, features):
        if isinstance(features, collections.abc.Mapping):
            features["y"] = super().forward(features.pop("x").mul_(2))
        else:
            features.y, features.x = super().forward(features.x.mul_(2)), None
        return (features,)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", ["BatchEncoding", "dataclass"])
def test_a_model_that_writes_to_its_input(oracle, tool, kind):
    dense, x = WritesToItsInput(*mlp()), torch.randn(100, 64, requires_grad=True) + 0
    features, before = Features(x) if kind == "dataclass" else oracle("transformers").BatchEncoding({"x": x}), x.clone()
    result = TOOLS[tool](dense, [(features,)])
    assert features.x is x and torch.equal(x, before) and getattr(features, "y", None) is None
    if tool == "compare":
        plain = nn.Sequential(*dense)
        assert result.output_error == true_error(plain, packed(plain), 2 * x)


def test_arrays_are_copied_and_what_cannot_be_copied_is_passed_on():
    class Model(nn.Linear):
        def forward(self, x, extra):
            assert extra.lock is lock
            extra.array += 1
            return super().forward(x + extra.array[0])

    extra = types.SimpleNamespace(lock=(lock := threading.Lock()), array=np.zeros(1))
    assert 0 < TOOLS["compare"](Model(64, 64), [(torch.randn(9, 64), extra)]).output_error < 0.2
    assert extra.array[0] == 0


def test_a_loader_may_refill_one_object():
    def loader():
        for x in inputs:
            features.x = x
            yield (features,)

    dense, inputs, features = WritesToItsInput(*mlp()), torch.randn(3, 9, 64), Features(None)
    assert TOOLS["compare"](dense, loader()) == TOOLS["compare"](dense, [(Features(x),) for x in inputs])


@pytest.mark.parametrize("tool", TOOLS)
def test_a_kv_cache_in_a_batch(hf, tool):
    dense = tiny("llama", torch.float32, num_hidden_layers=1)
    cache = dense(IDS, use_cache=True).past_key_values
    keys = cache.layers[0].keys
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # transformers is renaming this argument.
        TOOLS[tool](dense, [{"input_ids": IDS, "past_key_values": cache}])
    assert cache.layers[0].keys is keys


class Stateful(nn.Module):
    """Changes itself in evaluation mode, in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(20, 64, max_norm=1), mlp()
        self.gain, self.bias = nn.Parameter(torch.full((64,), 2.0)), nn.Parameter(torch.ones(64))
        self.register_buffer("mean", torch.zeros(64))
        self.register_buffer("steps", torch.zeros(()))
        self.calls, self.history, self.generator = 0, [], torch.Generator()
        self.cache = types.SimpleNamespace(last=torch.zeros(64))

    def forward(self, ids):
        self.gain.data.clamp_(max=1)
        self.bias.data = self.bias.data / 2
        y = self.layers(self.table(ids) * self.gain + self.bias + torch.rand(64, generator=self.generator))
        self.mean += y.mean(0)
        self.steps, self.calls, self.output = self.steps + 1, self.calls + 1, y
        self.cache.last[:] = y[0].detach()
        self.history.append(len(y))
        return y

    def state(self):
        tensors = self.table.weight, self.gain, self.bias, self.mean, self.steps, self.cache.last
        values = [(id(x), x.data_ptr(), x.requires_grad, x.grad, x.tolist()) for x in tensors]
        return values, set(vars(self)), self.calls, list(self.history), self.generator.get_state().tolist()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_model_that_changes_itself(tool, recwarn):
    before = (dense := Stateful()).state()
    TOOLS[tool](dense, [torch.randint(20, (50,))] * 2)
    assert dense.state() == before and dense.training and not recwarn


class Merging(nn.Linear):
    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.1 if mode else 0.1
        return super().train(mode)


def test_what_eval_does_is_undone():
    before = snapshot(dense := Merging(64, 64))
    TOOLS["compare"](dense, [torch.randn(9, 64)])
    assert snapshot(dense) == before and dense.training


class Rescaling(nn.Sequential):
    """Divides a weight in its first forward, as RWKV does."""

    rescaled = False

    def forward(self, x):
        if not self.rescaled:
            with torch.no_grad():
                self[0].weight.div_(4)
            self.rescaled = True
        return super().forward(x)


def test_a_model_that_rescales_its_weights():
    dense, x = Rescaling(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(2000, 64)
    rounded, calibrated = packed(dense), copy.deepcopy(dense)
    gptq_(calibrated, MXConfig(), [x])
    before = snapshot(dense), snapshot(rounded)
    report = compare(dense, rounded, x.split(1000))
    assert (snapshot(dense), snapshot(rounded)) == before and not dense.rescaled
    assert report.output_error == true_error(dense, rounded, x) and report.layers[0].output_error < 0.15
    assert compare(dense, calibrated, [x]).output_error < report.output_error
    quantize_(chosen := copy.deepcopy(dense), choose_formats(dense, [x], bits=8.25))
    assert compare(dense, chosen, [x]).output_error < 0.02


def test_weights_that_nothing_writes_to_are_not_copied(monkeypatch):
    saved, save = [], isolation._SavedTensor
    monkeypatch.setattr(isolation, "_SavedTensor", lambda x: saved.append(x) or save(x))
    for tool in TOOLS.values():
        tool(nn.Sequential(mlp(), OutputBuffer()), [torch.randn(100, 64)])
    assert {x.shape for x in saved} == {(100, 64)}


class OutputBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("out", torch.zeros(100, 64))

    def forward(self, x):
        return self.out.copy_(x)


class Memoizing(nn.Module):
    def forward(self, x):
        return vars(self).setdefault("result", x)


def writing_to_a_global():
    out, module = torch.zeros(100, 64), nn.Identity()
    module.register_forward_hook(lambda module, args, y: out.detach().copy_(y))
    return module


@pytest.mark.parametrize("last", [OutputBuffer, Memoizing, writing_to_a_global])
def test_two_models_that_return_one_object(last):
    dense, x = nn.Sequential(mlp(), last()), torch.randn(100, 64)
    model = packed(dense, shared=[dense[1]])
    expected = true_error(dense[0], model[0], x)
    assert compare(dense, model, [x]).output_error == expected
    assert distill_(model, dense, [x], held_out=[x], steps=0).error_before == expected


@pytest.mark.parametrize("shared", [lambda dense: [dense[1]], lambda dense: list(dense[1].parameters())])
def test_distilling_does_not_tune_what_the_dense_model_shares(shared):
    dense, batches = mlp(), list(torch.randn(8, 100, 64))
    model, before = packed(dense, shared(dense)), snapshot(dense)
    with torch.no_grad():
        model[2].bias.mul_(1.1)
    assert "2.bias" in distill_(model, dense, batches).tuned
    assert snapshot(dense) == before and all(p.requires_grad and p.grad is None for p in dense.parameters())


def test_a_shallow_copy_is_not_a_dense_model():
    quantize_(model := copy.copy(dense := mlp()), MXConfig())
    with pytest.raises(ValueError, match=r"is quantized in the dense model.*copy\.deepcopy"):
        compare(dense, model, [torch.randn(9, 64)])


def test_lazy_modules_are_refused():
    with pytest.raises(ValueError, match="lazy modules"):
        choose_formats(nn.Sequential(nn.Linear(64, 64), nn.LazyBatchNorm1d()), [torch.randn(9, 64)], bits=6)
