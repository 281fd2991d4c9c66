"""Quantization-aware training of transformers' stacked experts."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits, relative_error
from tiny_models import IDS, logits, packed, tiny

from mxquant import MXConfig, MXTrainingConfig, dequantize_, quantize_

pytestmark = pytest.mark.filterwarnings("error:the forward pass leaves", "error:.*has no packed form")

SETTINGS = {
    "gpt_oss": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 40},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96},
}
MXFP4, NVFP4 = MXConfig(), MXConfig(round_scales_to_power_of_2=False)


@pytest.fixture
def build(oracle):
    transformers = oracle("transformers")
    sizes = dict(vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=1, head_dim=32)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=2, initializer_range=0.1)

    def build(kind, implementation=None):
        config = transformers.AutoConfig.for_model(kind, **sizes, **SETTINGS[kind])
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation).eval()

    return build


def only_experts(module, fqn):
    return fqn.endswith(".experts")


def train(model, steps=4):
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(IDS, labels=IDS, use_cache=False).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


def logits_and_gradients(model):
    out = model(IDS, use_cache=False).logits
    stacks = [weight for weight in model.parameters() if weight.dim() == 3]
    return out.detach(), *torch.autograd.grad(out.square().sum(), stacks)


@pytest.mark.parametrize(
    "kind, config",
    [*((kind, MXFP4) for kind in SETTINGS), ("mixtral", NVFP4), ("gpt_oss", MXConfig(activation_dtype="int8"))],
    ids=str,
)
def test_packing_after_training_keeps_the_logits(build, kind, config):
    model = build(kind)
    classes, before = [type(module) for module in model.modules()], copy.deepcopy(model.state_dict())
    trained = quantize_(model, MXTrainingConfig(forward=config)).quantized
    train(model)
    stacks = {name: weight for name, weight in model.state_dict().items() if weight.dim() == 3}
    assert len(stacks) == 2 and stacks.keys() <= set(trained)
    assert not any(torch.equal(weight, before[name]) for name, weight in stacks.items())
    evaluated, while_training = logits(model), model(IDS).logits.detach()
    assert quantize_(model, config).quantized == trained
    assert_same_bits(logits(model), evaluated)
    assert relative_error(while_training, evaluated) < 1e-4
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize("activations, tolerance", [(None, 1e-5), ("int8", 0.1)])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_gradients_are_those_of_a_dense_model_with_the_rounded_weights(
    build, kind, implementation, activations, tolerance
):
    model, config = build(kind, implementation), MXConfig(activation_dtype=activations)
    quantize_(dense := copy.deepcopy(model), config, only_experts)
    dequantize_(dense)
    quantize_(model, MXTrainingConfig(forward=config), only_experts)
    for ours, expected in zip(logits_and_gradients(model), logits_and_gradients(dense.requires_grad_()), strict=True):
        assert relative_error(ours, expected) < tolerance


def test_gpt_oss_goes_from_its_checkpoint_format_through_training_and_back(hf, tmp_path):
    quantize_(model := tiny("gpt_oss"), MXFP4, only_experts)
    hf.save(model, tmp_path / "before", format="gpt-oss")
    model = hf.load(tmp_path / "before")
    published = logits(model)
    dequantize_(model)
    summary = quantize_(model.requires_grad_(), MXTrainingConfig(forward=MXFP4), only_experts)
    assert repr(summary).startswith("Switched 2 layers") and len(summary.quantized) == 4
    assert_same_bits(logits(model), published)
    model.activation_checkpointing_enable()
    train(model.train())
    expected = logits(model.eval())
    quantize_(model, MXFP4, only_experts)
    hf.save(model, tmp_path / "after", format="gpt-oss")
    assert_same_bits(logits(hf.load(tmp_path / "after")), expected)


def test_copies_and_second_calls(build):
    model = build("mixtral")
    dense = logits(model)
    quantize_(model, MXTrainingConfig(forward=MXFP4), only_experts)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(logits(twin), logits(model)) and not packed(twin)
    assert not torch.equal(logits(model), dense)
    summary = quantize_(model, MXTrainingConfig())
    assert "only by forward=" in summary.skipped["model.layers.0.mlp.experts.down_proj"]
    assert torch.equal(logits(model), dense) and type(model.model.layers[0].mlp.experts).__name__ == "MixtralExperts"


@pytest.mark.slow
@pytest.mark.parametrize("activations", [None, "int8"])
def test_compiled_experts(build, activations):
    torch.compiler.reset()
    experts = build("mixtral", "grouped_mm").model.layers[0].mlp.experts.bfloat16()
    quantize_(experts, MXTrainingConfig(forward=MXConfig(activation_dtype=activations)))
    inputs, runs = (torch.randn(6, 64).bfloat16(), torch.rand(6, 4).topk(2).indices, torch.rand(6, 2)), []
    for run in experts, torch.compile(experts, backend="aot_eager", fullgraph=True):
        out = run(*inputs)
        with torch.no_grad():
            evaluated = run(*inputs)
        runs.append([out, evaluated, *torch.autograd.grad(out.square().sum(), list(experts.parameters()))])
    torch.testing.assert_close(*runs)
