import copy

import pytest
import torch
from tiny_models import IDS, tiny
from torch import nn

from mxquant import MXConfig, compare, quantize_
from mxquant.accuracy import stash


def shares(dense, batches):
    quantize_(model := copy.deepcopy(dense), MXConfig())
    return [layer.share for layer in compare(dense, model, batches).layers]


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)])
def test_shares_are_the_same_from_the_file(hf, monkeypatch, kind, dtype):
    dense = tiny(kind, dtype)
    expected = shares(dense, [IDS])
    monkeypatch.setattr(stash, "_RESIDENT_BYTES", 0)
    assert shares(dense, [IDS]) == pytest.approx(expected, rel=0.02)


def test_what_does_not_fit_goes_to_the_file_and_weights_are_not_copied(monkeypatch, tmp_path):
    monkeypatch.setattr(stash, "_RESIDENT_BYTES", 1000)
    model = nn.Linear(64, 64)
    tensors = [torch.randn(200), torch.randn(30, 20).T, torch.tensor(True), torch.randn(200).bfloat16(), torch.ones(0)]
    monkeypatch.setattr(stash.tempfile, "TemporaryFile", lambda: open(tmp_path / "stash", "w+b"))  # noqa: SIM115
    with stash.differentiating(model) as put:
        assert put(model.weight.T)().data_ptr() == model.weight.data_ptr()
        fetches, expected = [put(x) for x in tensors], [x.clone() for x in tensors]
        for x in tensors:
            x.zero_()
        assert all(torch.equal(fetch(), x) for fetch, x in zip(fetches, expected, strict=True))
    assert 2800 <= (tmp_path / "stash").stat().st_size < 3000


class Overwriting(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).tanh().mul_(3))  # tanh's gradient needs the values that mul_ overwrites


class Keeping(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).tanh() * 3)


def test_a_model_may_overwrite_what_autograd_saved():
    layers, batches = (nn.Linear(64, 64), nn.Linear(64, 64)), [torch.randn(100, 64)]
    assert shares(Overwriting(*layers), batches) == shares(Keeping(*layers), batches)
