"""gptq_ gives the result of skipping no block, whatever the blocks do besides returning their output."""

import copy

import pytest
import torch
from tiny_models import snapshot, tiny
from torch import nn

from mxquant import MXConfig, gptq_
from mxquant.accuracy import widening
from mxquant.accuracy.gptq.trace import Trace
from mxquant.accuracy.interception import Product

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x, notes):
        self.hidden = self.layer(x).tanh()
        notes.append((self.hidden, self.hidden.std().item(), torch.rand(())))
        return x + self.hidden


class Model(nn.Module):
    """On batches that ask for it, `extra` is added to the input of a second head."""

    def __init__(self, extra):
        super().__init__()
        self.blocks, self.extra = nn.ModuleList(Block() for _ in range(3)), extra
        self.first, self.second = nn.Linear(32, 8), nn.Linear(32, 8)

    def forward(self, x, ask=False):
        notes, outputs = [], [x]
        for block in self.blocks:
            outputs.append(block(outputs[-1], notes))
        x = outputs[-1]
        return self.first(x) + self.second(x + self.extra(self, notes, outputs) if ask else x)


def last_token(x):
    return torch.cat([torch.zeros_like(x[1:]), x[-1:]])


def when_rounded(model, notes, outputs):
    """Only the quantized model reads the notes."""
    dense = outputs[0]
    for block in model.blocks:
        dense = dense + (dense @ block.layer.weight.flip(0).flip(0).T + block.layer.bias).tanh()
    return 0 if torch.allclose(outputs[-1], dense, atol=1e-4) else sum(note[0] for note in notes)


EXTRAS = {
    "a list": lambda model, notes, outputs: sum(note[0] for note in notes),
    "a faint list": lambda model, notes, outputs: 1e-3 * sum(note[0] for note in notes),
    "one token": lambda model, notes, outputs: sum(last_token(note[0]) for note in notes),
    "python numbers": lambda model, notes, outputs: sum(note[1] for note in notes),
    "an attribute": lambda model, notes, outputs: model.blocks[0].hidden,
    "the generator": lambda model, notes, outputs: torch.randn(32),
    "an early output": lambda model, notes, outputs: outputs[1].nan_to_num(),
    "a block again": lambda model, notes, outputs: model.blocks[1](outputs[-1], []),
    "a branch after rounding": when_rounded,
}


def batches():
    return [(torch.randn(64, 32), ask) for ask in (False, True, False)]


def without_skipping(model, batches, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trace, "_follow_stacks", lambda *args: None)
        gptq_(model := copy.deepcopy(model), MXConfig(), batches)
    return snapshot(model)


@pytest.mark.parametrize("extra", EXTRAS.values(), ids=EXTRAS)
def test_a_block_that_only_a_later_batch_needs(extra, monkeypatch):
    model, data = Model(extra), batches()
    expected = without_skipping(model, data, monkeypatch)
    with pytest.warns(UserWarning, match="takes the slow way") as caught:
        gptq_(model, MXConfig(), data)
    assert snapshot(model) == expected
    assert [warning.filename for warning in caught] == [__file__]


def test_side_effects_that_nothing_reads_keep_the_fast_way(monkeypatch):
    model, data = Model(lambda *args: 1), batches()
    expected = without_skipping(model, data, monkeypatch)
    gptq_(model, MXConfig(), data)
    assert snapshot(model) == expected


@pytest.mark.parametrize("change", ["another input", "a second use"])
def test_the_order_of_batches_does_not_decide_what_is_seen(change):
    model = Model(lambda model, notes, outputs: 3 * outputs[0].roll(1, 1))
    if change == "a second use":
        model.extra = lambda model, notes, outputs: model.second(outputs[0]).sum(1, keepdim=True)
    data, other = batches()[:2], copy.deepcopy(model)
    gptq_(model, MXConfig(), data)
    gptq_(other, MXConfig(), data[::-1])
    assert snapshot(model) == snapshot(other)


class Residual(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = x + layer(x)
        return x


def test_a_deep_model_without_a_stack_warns():
    gptq_(Residual(nn.Linear(32, 32) for _ in range(4)), MXConfig(), [torch.randn(64, 32)])
    with pytest.warns(UserWarning, match="slow way.* no ModuleList or Sequential in which each block takes"):
        gptq_(Residual(nn.Linear(32, 32) for _ in range(16)), MXConfig(), [torch.randn(64, 32)])


def test_a_decoder_runs_whole_only_once_for_each_batch(oracle):
    oracle("transformers")
    model, runs, mask = tiny("llama", torch.float32, num_hidden_layers=3), [], torch.arange(12) >= torch.eye(2, 1) * 5
    model.lm_head.register_forward_hook(lambda *args: runs.append(1))
    gptq_(model, MXConfig(), [(torch.randint(96, (2, 12)), mask) for _ in range(2)])
    assert len(runs) == 2


def test_t5_keeps_the_fast_way(oracle, monkeypatch):
    transformers = oracle("transformers")
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    model, ids = transformers.T5EncoderModel(config), [torch.randint(96, (2, 12))]
    expected = without_skipping(model, ids, monkeypatch)
    gptq_(model, MXConfig(), ids)
    assert snapshot(model) == expected


class Sharing(nn.Module):
    """As in Gemma 4, a later block reads what the first one put in a dict."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x, shared):
        return x + (self.layer(x) * shared.setdefault("keys", x.sin())).tanh()


class SharingModel(nn.ModuleList):
    def forward(self, x):
        shared = {}
        for block in self:
            x = block(x, shared)
        return x


def test_blocks_that_share_a_dict_keep_the_fast_way(monkeypatch):
    model, data = SharingModel(Sharing() for _ in range(4)), [torch.randn(64, 32)]
    expected = without_skipping(model, data, monkeypatch)
    gptq_(model, MXConfig(), data)
    assert snapshot(model) == expected


def test_each_product_is_computed_once_in_each_stream(oracle, monkeypatch):
    oracle("transformers")
    model, calls, dense, quantized = (
        tiny("llama", torch.float32, num_hidden_layers=3),
        [],
        Product.dense,
        Product.quantized,
    )
    monkeypatch.setattr(Product, "dense", lambda self: calls.append(self.target.fqn) or dense(self))
    monkeypatch.setattr(Product, "quantized", lambda self, w: calls.append(self.target.fqn) or quantized(self, w))
    attentions, multiply = [], widening.multiply
    monkeypatch.setattr(widening, "multiply", lambda *args: attentions.append(args[-1] is None) or multiply(*args))
    gptq_(model, MXConfig(), [torch.randint(96, (2, 12))])
    assert sum(attentions) == 3 * 3
    assert {calls.count(name) for name in calls if "layers.1." in name} == {3}  # the trace, and two streams
