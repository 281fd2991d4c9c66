import copy

import pytest
import torch
from helpers import relative_error
from tiny_models import snapshot, tiny
from torch import nn
from torchao.quantization import FqnToConfig

import mxquant
from mxquant import Float8Config, MXConfig, MXTensor, gptq_, interop, quantize_
from mxquant._torch_private import tree_leaves
from mxquant.accuracy import widening
from mxquant.accuracy.gptq import calibration
from mxquant.accuracy.gptq.replay import Replay
from mxquant.formats import ELEMENTS

pytestmark = pytest.mark.filterwarnings("error:Not calibrated")


def inputs(rows, width=64):
    """Correlated features, with the same covariance on every call."""
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, width) @ (mixing * torch.logspace(0, -2, width).unsqueeze(1)) / 3


def tokens(count, length=32):
    return list(torch.randint(3, 12, (count, 4, length)))


def mlp(depth=2, width=64):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


@torch.no_grad()
def against_rounding(model, config, batches, held_out, **options):
    """GPTQ's error as a fraction of plain rounding's, its model and its summary."""
    rounded, calibrated = copy.deepcopy(model), copy.deepcopy(model)
    quantize_(rounded, config, **options)
    summary = gptq_(calibrated, config, batches, **options)
    dense, plain, ours = (getattr(y := m(held_out), "logits", y) for m in (model, rounded, calibrated))
    return relative_error(ours, dense) / relative_error(plain, dense), calibrated, summary


@pytest.fixture
def forgotten(monkeypatch):
    """Has an entry for each time that skipping finished layers was given up."""
    calls, forget = [], Replay.stop_skipping
    monkeypatch.setattr(Replay, "stop_skipping", lambda self: calls.append(forget(self)))
    return calls


@pytest.mark.parametrize(
    "config",
    [
        *(MXConfig(elem_dtype=name) for name in (*ELEMENTS, "q5_0")),
        *(MXConfig(block_size=size) for size in (16, 256)),
        MXConfig(hadamard=True),
        MXConfig(round_scales_to_power_of_2=False),
        MXConfig(round_scales_to_power_of_2=False, hadamard=True),
        MXConfig(round_scales_to_power_of_2=False, elem_dtype="fp6_e3m2"),
        MXConfig(activation_dtype="fp8_e4m3", hadamard=True),
        Float8Config(),
        Float8Config(granularity="tensor"),
    ],
    ids=lambda config: config.weight_format.spec,
)
def test_beats_rounding_in_every_format_on_ragged_rows(config):
    ratio, model, _ = against_rounding(nn.Linear(72, 40), config, inputs(1024, 72).split(256), inputs(256, 72))
    assert ratio < 0.75
    assert (model.weight.format, model.weight.activations) == (config.weight_format, config.activation_format)
    assert not model.weight.requires_grad and not model.weight.qdata.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("slow", [False, True])
def test_half_models(dtype, slow, monkeypatch):
    monkeypatch.setattr(widening, "_slow_on_cpu", lambda dtype: slow)
    ratio, model, _ = against_rounding(mlp().to(dtype), MXConfig(), [inputs(512).to(dtype)], inputs(99).to(dtype))
    assert ratio < 0.75 and model[0].weight.dtype == dtype


@pytest.mark.parametrize(
    ("kind", "experts"),
    [("llama", None), ("gpt2", None), *((k, e) for k in ("mixtral", "gpt_oss") for e in ("eager", "grouped_mm"))],
)
def test_transformers(oracle, kind, experts, forgotten):
    oracle("transformers")
    changes = {"mixtral": {"num_local_experts": 3}, "gpt2": {"n_layer": 2}}.get(kind, {})
    model = tiny(kind, torch.float32, **changes)
    options = {}
    if experts:
        model.set_experts_implementation(experts)
        options = {"filter_fn": lambda module, fqn: fqn.endswith("experts")}
    ratio, calibrated, summary = against_rounding(model, MXConfig(), tokens(3), tokens(1)[0], **options)
    assert ratio < 0.8 and not summary.uncalibrated and not forgotten
    assert summary.quantized == quantize_(model, MXConfig(), **options).quantized
    assert not any("forward" in vars(module) or module._forward_hooks for module in calibrated.modules())


def test_experts_in_a_batched_product(oracle):
    transformers = oracle("transformers")
    config = transformers.Llama4TextConfig(hidden_size=64, intermediate_size=32, num_local_experts=2)
    experts = transformers.models.llama4.modeling_llama4.Llama4TextExperts(config)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=0.1)
    assert against_rounding(experts, MXConfig(), [inputs(1024)], inputs(256))[0] < 0.75


def test_experts_are_taken_a_few_at_a_time_and_idle_ones_reported(oracle, monkeypatch):
    oracle("transformers")
    model, batches, alive = tiny("mixtral", torch.float32), [torch.tensor([[5, 6, 7]])], []
    whole, collect = copy.deepcopy(model), calibration.Calibration._collect
    with pytest.warns(UserWarning, match=r"experts.gate_up_proj\[\d+\].*no batch reached it"):
        summary = gptq_(whole, MXConfig(), batches)
    assert 12 <= len(summary.uncalibrated) <= 20  # 3 tokens reach 2 to 6 of 12 experts, in two weights

    monkeypatch.setattr(calibration, "_HESSIAN_BYTES", 5 * 64 * 64 * 4)
    monkeypatch.setattr(
        calibration.Calibration, "_collect", lambda *args: alive.append(len(args[-1])) or collect(*args)
    )
    with pytest.warns(UserWarning, match="no batch reached it"):
        gptq_(model, MXConfig(), batches)
    assert max(alive) == 5 and snapshot(model) == snapshot(whole)


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="this torch hides out_proj's product")
def test_torchs_own_transformer(forgotten):
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    ratio, _, summary = against_rounding(model, MXConfig(), [inputs(512).view(16, 32, 64)], inputs(64).view(2, 32, 64))
    assert ratio < 0.8 and "layers.1.self_attn.out_proj.weight" in summary.quantized and not forgotten


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(1), nn.Linear(64, 64)

    def forward(self, x, gain=1.0):
        return x.add_(self.second(self.first(x)) * gain)


class Stack(nn.Module):
    def __init__(self, wiring, depth=4):
        super().__init__()
        self.blocks, self.head, self.wiring = nn.ModuleList(Block() for _ in range(depth)), nn.Linear(64, 8), wiring

    def forward(self, x):
        outputs = []
        for i, block in enumerate(self.blocks):
            x = block(x, gain=1 + i)
            outputs.append(x.clone())
        if self.wiring == "skip":
            x = x + outputs[0]
        elif self.wiring == "hidden skip":
            x = x + (outputs[0] > 0)
        elif self.wiring == "loop":
            x = self.blocks[1](x)
        return self.head(x)


@pytest.mark.filterwarnings("ignore:gptq_ cannot skip")
@pytest.mark.parametrize("wiring", ["chain", "skip", "hidden skip", "loop"])
def test_skipping_finished_blocks_changes_nothing(wiring, forgotten, monkeypatch):
    model, batches = Stack(wiring), inputs(256).split(128)
    whole, originals = copy.deepcopy(model), [batch.clone() for batch in batches]
    gptq_(model, MXConfig(), batches)
    assert len(forgotten) == (wiring != "chain")
    assert all(map(torch.equal, batches, originals))
    monkeypatch.setattr(calibration.Trace, "_follow_stacks", lambda *args: None)
    gptq_(whole, MXConfig(), batches)
    assert snapshot(model) == snapshot(whole)


def test_the_work_for_a_block_does_not_grow_with_depth(monkeypatch):
    model, runs, forward = Stack("chain", depth=8), [], Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, x, gain: runs.append(self) or forward(self, x, gain))
    gptq_(model, MXConfig(), [inputs(64)])
    assert [runs.count(block) for block in model.blocks] == [
        1 + 2 * 3
    ] * 8  # the trace; two groups and the output, twice


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_activations_kept_do_not_grow_with_depth(oracle, attention, monkeypatch):
    oracle("transformers")
    model, kept, inputs = tiny("llama", torch.float32, num_hidden_layers=4), [], Replay.inputs
    model.set_attn_implementation(attention)

    def counting(self, *args, **kwargs):
        kept.append(sum(x.numel() for x in tree_leaves(self._caches) if x is not None and any(x.stride())))
        return inputs(self, *args, **kwargs)

    monkeypatch.setattr(Replay, "inputs", counting)
    gptq_(model, MXConfig(), tokens(1, 64))
    assert max(kept) == 4 * 64 * 64 * 2 * (2 if attention == "sdpa" else 1)  # a block's output, and its attention's


def test_later_layers_make_up_for_earlier_ones():
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)), torch.randn(4096, 64)
    nn.init.orthogonal_(model[0].weight)
    dense, alone = copy.deepcopy(model), copy.deepcopy(model)
    gptq_(model, MXConfig(), [x])
    gptq_(alone[0], MXConfig(), [x])
    gptq_(alone[1], MXConfig(), [dense[0](x)])
    assert relative_error(model(x), dense(x).detach()) < 0.85 * relative_error(alone(x), dense(x).detach())


class Residual(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.first, self.second, self.factor = nn.Linear(64, 64), nn.Linear(64, 64), factor
        nn.init.orthogonal_(self.first.weight)

    def forward(self, x):
        hidden = self.first(x)
        return hidden + nn.functional.dropout(self.second(x.flip(1)), training=False) * self.factor


@pytest.mark.parametrize("factor", [1, -0.25])
def test_a_layer_makes_up_for_the_error_in_what_it_is_added_to(factor):
    model, x = Residual(factor), torch.randn(4096, 64)
    dense = copy.deepcopy(model)
    gptq_(model, FqnToConfig({"first": MXConfig(), "second": MXConfig(elem_dtype="int8")}), [x])
    assert (model(x) - dense(x)).norm() < 0.45 * (model.first(x) - dense.first(x)).norm()  # The ridge leaves 0.36.


class Cancelling(nn.Module):
    """Like Granite's early attention, the second layer subtracts a first token's hidden state from itself."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 32)
        self.first, self.second = nn.Linear(32, 32, bias=False), nn.Linear(64, 32, bias=False)
        self.register_buffer("rotation", nn.init.orthogonal_(torch.empty(32, 32)))
        self.second.weight.data[:, :32] = -self.rotation

    def forward(self, ids, attention_mask):
        hidden = self.first(self.embedding(ids))
        starts = (attention_mask.cumsum(1) == 1).unsqueeze(2)
        return hidden + self.second(torch.cat([hidden @ self.rotation * starts, hidden * ~starts], 2))


@pytest.mark.parametrize("padding", [0, 5])
def test_errors_that_a_first_token_cancels_stay_cancelled(padding):
    model, ids, mask = Cancelling(), torch.randint(1000, (512, 32)), torch.ones(512, 32, dtype=torch.long)
    mask[:, :padding] = 0
    gptq_(model, FqnToConfig({"first": MXConfig(), "second": MXConfig(elem_dtype="int8")}), [(ids, mask)])
    left, hidden = model(ids, mask)[:, padding], model.first(model.embedding(ids[:, padding]))
    assert left.norm() < 0.015 * hidden.norm()  # INT8's error alone. Aiming for the dense output leaves 0.04.


class Noisy(nn.Module):
    """Draws noise in evaluation too, as a variational autoencoder does."""

    def forward(self, x):
        return x + torch.randn_like(x)


def test_a_forward_that_draws_noise():
    model = nn.Sequential(nn.Linear(64, 64), Noisy(), nn.Linear(64, 64))
    batches, state = [inputs(2) for _ in range(128)], torch.get_rng_state()
    assert not gptq_(calibrated := copy.deepcopy(model), MXConfig(), batches).singular
    assert torch.equal(torch.get_rng_state(), state)
    assert relative_error(calibrated[2].weight.dequantize(), model[2].weight.detach()) < 0.14


class ExpertChoice(nn.Module):
    """The expert takes a fixed number of tokens, so its input has the same shape whichever they are."""

    def __init__(self):
        super().__init__()
        self.first, self.expert = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = self.first(x)
        chosen = x[:, 0].topk(len(x) // 2).indices
        return torch.zeros_like(x).index_add(0, chosen, self.expert(x[chosen]))


def test_tokens_that_rounding_reorders_are_not_paired():
    ratio, _, _ = against_rounding(ExpertChoice(), MXConfig(), inputs(1024).split(256), inputs(2048))
    assert ratio < 0.8


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.never, self.last = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x, rare=False):
        return self.last(self.rare(x) if rare else self.usual(x))


def test_branches_that_few_or_no_batches_take():
    model = Branches()
    plain = copy.deepcopy(model)
    quantize_(plain, MXConfig())
    with pytest.warns(UserWarning, match="never.weight: no batch reached it"):
        summary = gptq_(model, MXConfig(), [inputs(200), {"x": inputs(200), "rare": True}])
    assert summary.uncalibrated == {"never.weight": "no batch reached it"}
    assert snapshot(model.never) == snapshot(plain.never) and snapshot(model.rare) != snapshot(plain.rare)


def test_dead_and_dependent_inputs():
    model, x = nn.Linear(64, 32), torch.randn(512, 64)
    x[:, :3], x[:, 10] = 0, x[:, 11]
    dense = model.weight.detach().clone()
    summary = gptq_(model, MXConfig(), [x])
    assert repr(summary) == (
        "Quantized 1 weight to 4.25 bits a value: 8.3 kB -> 1.2 kB\n"
        "Dead inputs (3 in all): weight\n"
        "Singular Hessians, which were damped: weight"
    )
    # Other data may well use those inputs.
    assert relative_error(model.weight.dequantize()[:, :3], dense[:, :3]) < 0.2
    healthy = gptq_(nn.Linear(64, 32), MXConfig(), [torch.randn(512, 64)])
    assert not healthy.singular and not healthy.dead_inputs


@pytest.mark.parametrize("rows", [1, 8])
def test_too_few_rows_do_little_harm(rows):
    ratio, _, summary = against_rounding(nn.Linear(64, 256), MXConfig(), [torch.randn(rows, 64)], torch.randn(256, 64))
    assert ratio < 1.15 and summary.singular == ("weight",)


@pytest.mark.parametrize(("value", "reason"), [(0.0, "were all zero"), (1e25, "overflowed")])
def test_inputs_without_a_hessian(value, reason):
    with pytest.warns(UserWarning, match=f"weight: the squares of its inputs {reason}"):
        ratio, _, _ = against_rounding(nn.Linear(64, 8), MXConfig(), [torch.full((4, 64), value)], inputs(8))
    assert ratio == 1


@pytest.mark.parametrize(("weights", "activations"), [(1e-30, 1), (1e30, 1), (1, 1e-15), (1, 1e15)])
def test_extreme_magnitudes(weights, activations):
    model = nn.Linear(64, 16, bias=False).requires_grad_(False)
    model.weight.mul_(weights)[0] = 0
    ratio, model, _ = against_rounding(model, MXConfig(), [inputs(512) * activations], inputs(99))
    assert ratio < 0.75 and not model.weight.dequantize()[0].any()


def test_weights_on_the_grid_stay():
    model = nn.Linear(64, 16).requires_grad_(False)
    expected = model.weight.copy_(MXTensor.from_hp(model.weight).dequantize()).clone()
    gptq_(model, MXConfig(), [inputs(128)])
    assert torch.equal(model.weight.dequantize(), expected)


def test_every_way_to_give_batches():
    class Named(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    x, model = inputs(128), Named(64, 8)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=128)
    results = []
    for batches in [x], x, iter([x]), [(x,)], [{"x": x}], {"x": x}, loader, [x, x[:0]]:
        gptq_(copied := copy.deepcopy(model), MXConfig(), batches)
        results.append(snapshot(copied))
    with torch.inference_mode():
        gptq_(model, MXConfig(), [x.clone()])
    assert all(result == snapshot(model) for result in results)


def test_a_generator_may_refill_one_buffer():
    model, parts, buffer = nn.Linear(64, 8), inputs(128).split(32), torch.empty(32, 64)
    gptq_(expected := copy.deepcopy(model), MXConfig(), parts)
    gptq_(model, MXConfig(), (buffer.copy_(x) for x in parts))
    assert snapshot(model) == snapshot(expected)


def test_padding_is_left_out(oracle):
    oracle("transformers")
    ids, mask, results = tokens(1)[0], torch.ones(4, 32, dtype=torch.long), []
    mask[1:, 20:] = 0
    for padding in 0, 50:
        model = tiny("gpt2", torch.float32)
        gptq_(model, MXConfig(), [{"input_ids": ids.masked_fill(mask == 0, padding), "attention_mask": mask}])
        results.append(snapshot(model))
    assert results[0] == results[1]


def test_modes_and_running_statistics_are_kept():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 8).eval())
    with torch.autocast("cpu"):
        gptq_(model, MXConfig(), [inputs(128)])
    assert [module.training for module in model] == [True, True, True, False] and model[1].num_batches_tracked == 0


def test_a_second_call_takes_only_what_is_left():
    model = mlp(3)
    quantize_(model, MXConfig(elem_dtype="fp8_e4m3"), lambda module, fqn: fqn == "2")
    assert gptq_(model, MXConfig(), [inputs(128)]).quantized == ("0.weight", "4.weight")
    assert gptq_(model, MXConfig(), [inputs(128)]).quantized == ()
    assert model[2].weight.elem_dtype == "fp8_e4m3"


@pytest.mark.parametrize("fault", ["interrupt", "nan", "shape"])
def test_a_failure_leaves_the_model_as_it_was(fault, monkeypatch):
    model, batches = Stack("chain"), [inputs(64), inputs(64)]
    before, error, message = snapshot(model), ValueError, "batch 1 gives blocks.0.first.0.weight an input with a NaN"
    if fault == "interrupt":
        solve, error, message = calibration.Solver.solve, KeyboardInterrupt, None

        def interrupted(self, weights, *rest):
            if len(weights[0]) == 8:
                raise KeyboardInterrupt
            solve(self, weights, *rest)

        monkeypatch.setattr(calibration.Solver, "solve", interrupted)
    elif fault == "nan":
        batches[1][3, 3] = torch.nan
    else:
        batches[1], error, message = inputs(4, 32), ValueError, "batch 1 gives blocks.0.first.0.weight 32 features"
    with pytest.raises(error, match=message):
        gptq_(model, MXConfig(), batches)
    assert snapshot(model) == before and all(p.requires_grad for p in model.parameters())
    assert all(m.training and "forward" not in vars(m) and not m._forward_hooks for m in model.modules())


@pytest.mark.parametrize(
    ("config", "batches", "error", "message"),
    [
        (MXConfig, [], TypeError, "the class MXConfig; call it"),
        (MXConfig(stochastic_casting=True), [], ValueError, "leave out stochastic_casting"),
        (MXConfig(), [], ValueError, "batches is empty"),
        (MXConfig(), None, TypeError, "not NoneType"),
        (MXConfig(), [[inputs(4), torch.zeros(4)]], TypeError, "batch 0 has 2 items.* leave out the labels"),
        (MXConfig(), ["some text"], TypeError, "batch 0 .* tokenize text first"),
    ],
)
def test_bad_arguments(config, batches, error, message):
    with pytest.raises(error, match=message):
        gptq_(mlp(), config, batches)


def test_weights_without_values():
    with pytest.raises(ValueError, match=r"0\.weight is on the meta device"):
        gptq_(mlp().to("meta"), MXConfig(), [inputs(4)])
    model = mlp().requires_grad_(False)
    model[2].weight[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"2\.weight holds a NaN or an Inf"):
        gptq_(model, MXConfig(), [inputs(4)])


def test_other_tools_read_the_result(oracle):
    gguf, model = oracle("gguf"), nn.Linear(64, 8)
    gptq_(model, MXConfig(), [inputs(128)])
    expected = model.weight.dequantize()
    blocks = interop.to_gguf(model.weight)
    assert torch.equal(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)), expected)
    assert torch.equal(interop.to_torchao(model.weight).dequantize(torch.float32), expected)


def test_rotated_weights_survive_a_checkpoint(tmp_path):
    model, loaded = mlp(), mlp()
    gptq_(model, MXConfig(hadamard=True), [inputs(128)])
    mxquant.save(model, tmp_path / "model.safetensors")
    mxquant.load(loaded, tmp_path / "model.safetensors")
    assert snapshot(loaded) == snapshot(model)


def test_transformers_can_save_the_result(oracle, tmp_path):
    oracle("transformers")
    model = tiny()
    gptq_(model, MXConfig(), tokens(1))
    model.save_pretrained(tmp_path)
    assert snapshot(mxquant.hf.load(tmp_path)) == snapshot(model)
