import copy
import itertools
import re

import pytest
import torch
from tiny_models import packed, snapshot, tiny
from torch import nn
from torchao.quantization import FqnToConfig

from mxquant import MXConfig, choose_formats, compare, quantize_
from mxquant.accuracy.budget import Destination, _least_error, choose

FP4, INT8 = MXConfig(), MXConfig(elem_dtype="int8")


def applied(dense, recipe):
    model = copy.deepcopy(dense)
    return model, quantize_(model, recipe)


class Sum(nn.Module):
    """Layers that are alike but for how much of their output counts. The last is never called."""

    def __init__(self, gains):
        super().__init__()
        self.gains, self.layers = gains, nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(len(gains) + 1))

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip(self.gains, self.layers, strict=False))


def test_the_search_finds_the_best_choice():
    sizes, errors = torch.randint(1, 50, (6, 3)), torch.rand(6, 3, dtype=torch.float64)
    items = torch.arange(6)
    for room in int(sizes.amin(1).sum()), 120, 160, 1000:
        fitting = [list(p) for p in itertools.product(range(3), repeat=6) if sizes[items, list(p)].sum() <= room]
        assert _least_error(sizes, errors, room) == min(fitting, key=lambda picks: errors[items, picks].sum())


@pytest.mark.parametrize(("calibrated", "wider"), [(False, "layers.0.weight"), (True, "layers.1.weight")])
def test_a_calibrated_model_spends_no_bits_on_a_constant_input(calibrated, wider):
    """The first layer counts for less, but its input has a large mean, whose error GPTQ would remove."""
    model = Sum([1, 3])
    del model.layers[2]
    model.layers[0].register_forward_pre_hook(lambda _, args: args[0] + 10)
    destination, batches = Destination(calibrated=calibrated), [torch.randn(256, 64)]
    recipe = choose(model, lambda: (model, batches), 6.25, None, lambda _: [FP4, INT8], destination)
    assert [name for name, weight in packed(applied(model, recipe)[0]).items() if weight.elem_dtype == "int8"] == [
        wider
    ]


def test_bits_go_where_the_output_needs_them():
    with pytest.warns(UserWarning, match="no batch shows the effect of layers.3.weight; it is taken to be average"):
        recipe = choose_formats(model := Sum([1, 10, 0.1]), [torch.randn(64, 64)], bits=6.25, candidates=[FP4, INT8])
    found = [layer.weight.elem_dtype for layer in applied(model, recipe)[0].layers]
    assert found == ["fp4_e2m1", "int8", "fp4_e2m1", "int8"]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_budgets_are_met_and_more_is_better(hf, kind):
    # Each token uses every expert, since one changed route would outweigh all rounding in so few tokens.
    dense, errors = tiny(kind, torch.float32, **({"num_experts_per_tok": 12} if kind == "mixtral" else {})), []
    before, (batch, other) = snapshot(dense), torch.randint(96, (2, 4, 48))
    for bits in 4.25, 5.5, 7:
        recipe = choose_formats(dense, [batch], bits=bits)
        model, summary = applied(dense, recipe)
        assert type(recipe) is FqnToConfig and bits - 0.7 < summary.bits_per_weight <= bits
        assert bits > 4.25 or (model.get_input_embeddings().weight.elem_dtype and model.lm_head.weight.elem_dtype)
        errors.append(compare(dense, model, [other]).kl)
    assert errors[0] > 1.5 * errors[1] > 2.25 * errors[2] and snapshot(dense) == before
    assert applied(dense, choose_formats(dense, [batch], max_bytes=summary.bytes_after))[1] == summary
    weights = dict(model.named_parameters(remove_duplicate=False))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind != "mixtral")
    assert not any(name.endswith("gate.weight") for name in packed(model))
    for name in (name for name in weights if "q_proj" in name):  # Servers need one format for the three.
        assert len({weights[name.replace("q_proj", f"{letter}_proj")].format for letter in "qkv"}) == 1


def test_the_budget_is_spent_when_the_errors_tie():
    model = Sum([0, 0])
    model.layers.pop(2)
    model.layers[0].weight.data *= 10
    for bits, wanted in (8.25, [INT8, INT8]), (6.25, [INT8, FP4]):
        recipe = choose_formats(model, [torch.randn(8, 64)], bits=bits, candidates=[FP4, INT8])
        assert [layer.weight.elem_dtype for layer in applied(model, recipe)[0].layers] == [c.elem_dtype for c in wanted]
    # One layer matters, and the other gets what is left.
    model.gains = [0, 1]
    recipe = choose_formats(model, [torch.randn(8, 64)], bits=8.25, candidates=[FP4, INT8])
    assert applied(model, recipe)[1].bits_per_weight == 8.25


def test_an_embedding_is_judged_by_its_lookups():
    model = nn.Sequential(nn.Embedding(64, 64), Sum([1]))
    model[1].layers.pop(1)
    model[1].layers[0].weight.data = torch.eye(64)  # which every format holds exactly
    recipe = choose_formats(model, [torch.arange(64)], bits=6.25, candidates=[FP4, INT8])
    assert recipe.fqn_to_config == {"0": INT8, "1.layers.0": FP4}


def test_an_impossible_budget_names_the_smallest_size_before_any_batch_is_read(hf):
    dense = tiny()
    with pytest.raises(ValueError, match=r"cannot fit in 1000 bytes; the smallest .* at 4.25 bits a weight") as error:
        choose_formats(dense, map(pytest.fail, "x"), max_bytes=1000)
    least = int(re.search(r"\((\d+) bytes", str(error.value))[1])
    assert applied(dense, choose_formats(dense, [torch.arange(9)[None]], max_bytes=least))[1].bytes_after == least
    with pytest.raises(ValueError, match=r"cannot fit in 8 bits a weight.* at 8.25 bits"):
        choose_formats(dense, [], bits=8, candidates=[INT8])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({}, TypeError, "either bits or max_bytes"),
        ({"bits": 5, "max_bytes": 10**6}, TypeError, "either bits or max_bytes"),
        ({"max_bytes": "100 megs"}, ValueError, "is not a size, such as 100MB"),
        ({"bits": float("nan")}, ValueError, "cannot fit in nan bits"),
        ({"bits": 5, "candidates": []}, ValueError, "candidates is empty"),
        ({"bits": 5, "candidates": FP4}, TypeError, "must be a list of configs"),
        ({"bits": 5, "candidates": [MXConfig]}, TypeError, "the class MXConfig; call it"),
        ({"bits": 5}, ValueError, "a NaN or an Inf"),
    ],
)
def test_mistakes(keywords, error, message):
    with pytest.raises(error, match=message):
        choose_formats(nn.Linear(32, 32), [torch.full((2, 32), torch.nan)], **keywords)
