import copy
import dataclasses
import gc
import json
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from mxquant import Float8Config, MXConfig, MXTensor, dequantize_, quantize, quantize_
from mxquant.config import quantize_weight


class Tiny(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.body = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 64, bias=False))
        self.lm_head = nn.Linear(64, 50, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        return self.lm_head(self.body(self.embed(tokens)))


TOKENS = torch.arange(12).view(2, 6)
BODY = ("body.0.weight", "body.2.weight")


def everything(module, fqn):
    return True


def quantized_names(model):
    return tuple(name for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, MXTensor))


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("config", "weights", "activations"),
    [
        (MXConfig(), "fp4_e2m1/32/e8m0/even", None),
        (MXConfig(elem_dtype=torch.float8_e5m2, block_size=128, scale_rounding="ceil"), "fp8_e5m2/128/e8m0/ceil", None),
        (MXConfig(round_scales_to_power_of_2=False), "fp4_e2m1/16/e4m3/nearest", None),
        (MXConfig(stochastic_casting=True, activation_dtype="int8"), "fp4_e2m1/32/e8m0/rceil", "int8/32/e8m0/even"),
        (
            MXConfig(scale_rounding="stochastic", hadamard=True, activation_dtype=torch.float8_e4m3fn),
            "fp4_e2m1/32/e8m0/stochastic/hadamard",
            "fp8_e4m3/32/e8m0/even/hadamard",
        ),
        (Float8Config(), "fp8_e4m3/32/row/nearest", None),
        (
            Float8Config(
                elem_dtype=torch.float8_e5m2,
                granularity="tensor",
                round_scales_to_power_of_2=True,
                quantize_activations=True,
            ),
            "fp8_e5m2/32/tensor/rceil",
            "fp8_e5m2/32/tensor/rceil",
        ),
    ],
)
def test_configs(config, weights, activations, oracle):
    model = Tiny()
    wanted = model(TOKENS)
    assert quantize_(model, config).quantized == quantized_names(model) == BODY
    weight = model.body[0].weight
    assert (weight.format.spec, weight.activations and weight.activations.spec) == (weights, activations)
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad
    assert 0.01 < error(model(TOKENS), wanted) < 0.35
    torchao = oracle("torchao.core.config")
    assert torchao.config_from_dict(json.loads(json.dumps(torchao.config_to_dict(config)))) == config


@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (MXConfig, {"elem_dtype": "fp4"}),
        (MXConfig, {"block_size": 32.0}),
        (MXConfig, {"scale_rounding": "up"}),
        (MXConfig, {"scale_rounding": "even", "round_scales_to_power_of_2": False}),
        (MXConfig, {"stochastic_casting": "no"}),
        (MXConfig, {"activation_dtype": torch.bfloat16}),
        (MXConfig, {"hadamard": 1}),
        (Float8Config, {"elem_dtype": "fp4_e2m1"}),
        (Float8Config, {"elem_dtype": torch.int8}),
        (Float8Config, {"granularity": "block"}),
        (Float8Config, {"round_scales_to_power_of_2": None}),
        (Float8Config, {"quantize_activations": "yes"}),
    ],
)
def test_a_bad_field_is_named(cls, fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))}="):
        cls(**fields)


def test_configs_are_frozen_values():
    assert len({MXConfig(), MXConfig(elem_dtype=torch.float4_e2m1fn_x2)}) == 1
    assert dataclasses.replace(MXConfig(), round_scales_to_power_of_2=False).weight_format.block_size == 16
    with pytest.raises(dataclasses.FrozenInstanceError):
        MXConfig().block_size = 16
    with pytest.raises(TypeError, match="positional"):
        MXConfig("fp4_e2m1")


def test_stochastic_casting_reaches_the_weights():
    weight, config = torch.randn(8, 64), MXConfig(stochastic_casting=True)
    assert not torch.equal(quantize_weight(weight, config).qdata, quantize_weight(weight, config).qdata)


@pytest.mark.parametrize("granularity", ["row", "tensor"])
@pytest.mark.parametrize("power_of_2", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_against_torch_and_torchao(granularity, power_of_2, dtype, oracle):
    weight = torch.randn(16, 70) * torch.logspace(-3, 3, 16)[:, None]
    t = quantize_weight(
        weight, Float8Config(elem_dtype=dtype, granularity=granularity, round_scales_to_power_of_2=power_of_2)
    )
    amax = weight.abs().amax(1, keepdim=True) if granularity == "row" else weight.abs().max().expand(16, 1)
    multiplier = oracle("torchao.float8.float8_utils").amax_to_scale(amax, dtype, power_of_2)
    torch.testing.assert_close(t.scale, 1 / multiplier, rtol=0 if power_of_2 else 2e-7, atol=0)
    assert torch.equal(t.qdata[:, :70], (weight / t.scale).to(dtype).view(torch.uint8))


def test_summary():
    model = Tiny()
    model.pairs = nn.ModuleList(nn.Bilinear(2, 3, 2) for _ in range(4))
    summary = quantize_(model, MXConfig())
    assert summary.bytes_before - summary.bytes_after == 2 * 64 * 96 * (4 - 17 / 32)
    assert_expected_inline(
        str(summary),
        """\
Quantized 2 weights to 4.25 bits a value: 76.1 kB -> 33.5 kB
Skipped embed.weight: an embedding
Skipped lm_head.weight: the output head
Skipped pairs.0.weight, pairs.1.weight and 2 more: not a linear weight (Bilinear)""",
    )


def test_a_bare_layer():
    layer = nn.Linear(40, 8)
    assert quantize_(layer, MXConfig()).quantized == quantized_names(layer) == ("weight",)


def test_output_head_by_getter():
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 5)))
    model[0].get_output_embeddings = lambda: model[0][1]
    assert quantize_(model, MXConfig()).skipped == {"0.1.weight": "the output head"}


def test_filter_fn_replaces_the_default_choice():
    model = Tiny()
    summary = quantize_(model, MXConfig(), lambda module, fqn: fqn in ("embed", "lm_head", "body.1", "body.2"))
    assert quantized_names(model) == ("embed.weight", "body.2.weight", "lm_head.weight")
    assert summary.skipped == {"body.0.weight": "not picked by filter_fn"}
    dense = copy.deepcopy(model)
    dequantize_(dense)
    assert error(model(TOKENS), dense(TOKENS)) < 1e-4


@pytest.mark.parametrize("by_memory", [False, True])
@pytest.mark.parametrize("filter_fn", [None, lambda module, fqn: isinstance(module, nn.Linear), everything])
def test_tied_weights_stay_tied(filter_fn, by_memory):
    model = Tiny(tied=True)
    if by_memory:
        model.load_state_dict(model.state_dict(), assign=True)
    summary = quantize_(model, MXConfig(), filter_fn)
    dense = 4 * (50 * 64 + 2 * 64 * 96 + 3 * 96)
    if filter_fn is everything:
        assert isinstance(model.embed.weight, MXTensor) and model.lm_head.weight is model.embed.weight
        assert summary.bytes_after == dense - (50 * 64 + 2 * 64 * 96) * (4 - 17 / 32)
    else:
        assert summary.skipped["lm_head.weight"] == "tied to embed.weight"
        assert summary.bytes_after == dense - 2 * 64 * 96 * (4 - 17 / 32)
    dequantize_(model)
    assert quantized_names(model) == ()
    assert model.lm_head.weight.data_ptr() == model.embed.weight.data_ptr()


def test_dequantize_keeps_buffers_tied():
    model, table = nn.Sequential(nn.Identity(), nn.Identity()), MXTensor.from_hp(torch.randn(4, 32))
    model[0].register_buffer("table", table)
    model[1].register_buffer("table", table, persistent=False)
    dequantize_(model)
    assert model[0].table is model[1].table and type(model[0].table) is torch.Tensor
    assert torch.equal(model[0].table, table.dequantize()) and list(model.state_dict()) == ["0.table"]


def test_a_layer_used_twice_is_not_tied():
    layer = nn.Linear(32, 32)
    assert quantize_(nn.Sequential(layer, layer), MXConfig()).quantized == ("0.weight",)


@pytest.mark.filterwarnings("error::UserWarning")
def test_never_twice():
    model = Tiny()
    quantize_(model, MXConfig())
    weight = model.body[0].weight
    summary = quantize_(model, Float8Config())
    assert (summary.quantized, summary.skipped["body.0.weight"]) == ((), "already quantized")
    assert model.body[0].weight is weight


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.ParameterDict({"stack": torch.randn(4, 64, 64)}), "not a linear weight"),
        (lambda: nn.LazyLinear(4), "not initialized"),
        (lambda: nn.Embedding(4, 32, max_norm=1), "not a linear weight"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 4)), "not a linear weight"),
    ],
)
def test_the_caller_is_told_when_nothing_is_quantized(make, reason):
    with pytest.warns(UserWarning, match=f"(?s)nothing to quantize.*{reason}") as caught:
        assert quantize_(make(), MXConfig(), everything).skipped
    assert caught[0].filename == __file__


def test_nothing_changes_after_an_error():
    model = Tiny()
    model.body[2].double()
    with pytest.raises(TypeError, match=r"body\.2\.weight has dtype torch\.float64"):
        quantize_(model, MXConfig())
    with pytest.raises(KeyError):
        quantize_(model, MXConfig(), lambda module, fqn: {"embed": True, "body.0": True}[fqn])
    with pytest.raises(TypeError, match="the class MXConfig; call it"):
        quantize_(model, MXConfig)
    with pytest.raises(TypeError, match="filter_fn must be"):
        quantize_(model, MXConfig(), "body")
    with pytest.raises(TypeError, match="model must be"):
        quantize_(model.state_dict(), MXConfig())
    assert quantized_names(model) == ()


def test_each_dense_weight_is_freed_before_the_next_is_cast(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    storages, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []

    def spy(*args):
        alive.append(sum(storage() is not None for storage in storages))
        return quantize_weight(*args)

    monkeypatch.setattr(quantize.casting, "quantize_weight", spy)
    gc.disable()
    try:
        quantize_(model, MXConfig())
    finally:
        gc.enable()
    assert alive == [3, 2, 1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("config", [MXConfig(), MXConfig(round_scales_to_power_of_2=False), Float8Config()])
def test_load_state_dict_in_every_direction(config, mode):
    with mode():
        dense, other, expanded = Tiny(), Tiny(), Tiny()
        model = copy.deepcopy(dense)
        quantize_(model, config)
        quantize_(other, config)
        with torch.device("meta"):
            empty, assigned = Tiny(), Tiny()
        quantize_(empty, config)
        other.load_state_dict(dense.state_dict())
        empty.to_empty(device="cpu").load_state_dict(model.state_dict())
        assigned.load_state_dict(model.state_dict(), assign=True)
        expanded.load_state_dict(model.state_dict())
    with torch.no_grad():
        for loaded in other, empty, assigned:
            assert quantized_names(loaded) == BODY
            assert torch.equal(loaded(TOKENS), model(TOKENS))
        assert quantized_names(expanded) == ()
        assert error(model(TOKENS), expanded(TOKENS)) < 1e-4


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_module_conversions(mode):
    model = Tiny(tied=True)
    quantize_(model, MXConfig(), everything)
    wanted, half = model(TOKENS), copy.deepcopy(model)
    with mode():
        half.to("cpu").bfloat16()
        assert half(TOKENS).dtype == half.body[0].weight.dtype == torch.bfloat16
        assert error(half(TOKENS), wanted) < 0.02
    assert half.lm_head.weight is half.embed.weight
    assert isinstance(half.embed.weight, nn.Parameter)
    assert model.share_memory().body[0].weight.qdata.is_shared()
    assert model.to("meta").body[0].weight.qdata.is_meta


@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer_layer(training):
    layer = nn.TransformerEncoderLayer(64, 4, 96, dropout=0, batch_first=True).train(training)
    assert len(quantize_(layer, MXConfig()).quantized) == 3
    dense, x = copy.deepcopy(layer), torch.randn(2, 5, 64)
    dequantize_(dense)
    with torch.set_grad_enabled(training):
        assert error(layer(x), dense(x)) < 1e-4


@pytest.mark.parametrize("config", [MXConfig(), Float8Config()])
def test_torchaos_quantize(config, oracle):
    torchao, model = oracle("torchao.quantization"), Tiny()
    ours = copy.deepcopy(model)
    quantize_(ours, config, lambda module, fqn: isinstance(module, nn.Linear))
    torchao.quantize_(model, config)
    torchao.quantize_(model, MXConfig(elem_dtype="int8"))
    assert quantized_names(model) == (*BODY, "lm_head.weight")
    assert torch.equal(model(TOKENS), ours(TOKENS))


def test_torchaos_quantize_takes_a_weight_that_is_no_parameter(oracle):
    layer = nn.Linear(32, 4)
    del layer.weight
    layer.weight = torch.ones(4, 32)
    oracle("torchao.quantization").quantize_(layer, MXConfig())
    assert quantized_names(layer) == ("weight",)


def test_torchaos_fqn_to_config(oracle):
    torchao, model = oracle("torchao.quantization"), Tiny()
    model.body.stack = nn.Parameter(torch.randn(4, 64, 64))
    configs = {"body.0": MXConfig(), r"re:.*\.2\.weight": Float8Config(), "body.stack": MXConfig(elem_dtype="int8")}
    torchao.quantize_(model, torchao.FqnToConfig(configs), filter_fn=None)
    found = {name: model.get_parameter(name).elem_dtype for name in quantized_names(model)}
    assert found == {"body.0.weight": "fp4_e2m1", "body.2.weight": "fp8_e4m3", "body.stack": "int8"}


def test_other_libraries_weights_are_left_alone(oracle):
    torchao, model = oracle("torchao.quantization"), Tiny()
    torchao.quantize_(model.body[0], torchao.Int8WeightOnlyConfig())
    summary = quantize_(model, MXConfig())
    assert summary.quantized == ("body.2.weight",)
    assert summary.skipped["body.0.weight"].startswith("not a plain tensor")
