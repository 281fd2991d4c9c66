"""PEFT's adapters over layers in quantization-aware training: what was trained is what gets packed."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits, relative_error, with_lora
from tiny_models import IDS, logits, packed, snapshot, tiny

from mxquant import MXConfig, MXTrainingConfig, gptq_, quantize_

MXFP4, NVFP4 = MXConfig(), MXConfig(round_scales_to_power_of_2=False)


@pytest.fixture(scope="module")
def peft(oracle):
    return oracle("peft")


def aware(model, forward=MXFP4, filter_fn=None):
    quantize_(model, MXTrainingConfig(forward=forward), filter_fn)
    return model


def small(kind="llama", dtype=torch.float32, **changes):
    return tiny(kind, dtype, num_hidden_layers=1, **changes)


def train(model):
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model.train()(IDS, labels=IDS).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.02
    return logits(model.eval())


def assert_merges_and_packs(model, expected, config=MXFP4, filter_fn=None, **options):
    merged = model.merge_and_unload(**options)
    assert_same_bits(logits(merged), expected)
    assert quantize_(merged, config, filter_fn).quantized
    assert_same_bits(logits(merged), expected)


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    "kind, config, options",
    [
        ("llama", MXFP4, {}),
        ("llama", NVFP4, {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1}),
        ("llama", MXFP4, {"use_dora": True}),
        ("gpt2", MXFP4, {"fan_in_fan_out": True}),
        ("gpt_oss", MXFP4, {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}),
    ],
    ids=["lora", "nvfp4", "dora", "conv1d", "experts"],
)
def test_merging_and_packing_keep_the_trained_outputs(peft, kind, config, options, lora_first):
    model = small(kind)
    model = (
        aware(with_lora(peft, model, **options), config)
        if lora_first
        else with_lora(peft, aware(model, config), **options)
    )
    assert_merges_and_packs(model, train(model), config)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_in_bfloat16_with_an_adapted_embedding(peft, safe_merge):
    base = aware(small(dtype=torch.bfloat16, tie_word_embeddings=False), filter_fn=lambda *_: True)
    model = with_lora(peft, base, target_modules=["embed_tokens", "up_proj"])
    assert_merges_and_packs(model, train(model), filter_fn=lambda *_: True, safe_merge=safe_merge)


def test_the_gradient_is_that_of_the_merged_weight(peft):
    model = with_lora(peft, aware(small(), MXConfig(elem_dtype="int8")), init_lora_weights=False)
    quantize_(model, MXTrainingConfig(elem_dtype="int8", forward=MXConfig(elem_dtype="int8")))
    found = []
    for each in model, with_lora(peft, small(), init_lora_weights=False):
        each.load_state_dict(model.state_dict())
        each(IDS, labels=IDS).loss.backward()
        found.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert relative_error(*found) < 0.1


def test_dropout_and_the_adapter_s_bias_act_as_they_do_on_a_dense_layer(peft):
    dense, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(9, 64)
    dense = with_lora(peft, dense, init_lora_weights=False, lora_dropout=0.5, lora_bias=True).train()
    outputs = []
    for model in dense, aware(copy.deepcopy(dense), MXConfig(elem_dtype="int8")):
        torch.manual_seed(0)
        outputs.append(model(x).detach())
    assert relative_error(*outputs) < 0.02 < relative_error(dense(x).detach(), outputs[0]) / 10


def test_disabling_unloading_copying_and_pickling(peft):
    base = logits(model := aware(small(), NVFP4))
    expected = train(model := with_lora(peft, model, target_modules=["q_proj", "v_proj"]))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_merges_and_packs(twin, expected, NVFP4)
    with model.disable_adapter():
        assert_same_bits(logits(model), base)
    assert_same_bits(logits(copy.deepcopy(model).unload()), base)
    model.merge_adapter()
    with model.disable_adapter():  # which unmerges during the forward pass
        assert relative_error(logits(model), base) < 1e-3


def test_packing_before_the_merge(peft):
    expected = train(model := with_lora(peft, aware(small(), NVFP4), target_modules=["v_proj"]))
    with pytest.raises(ValueError, match="merge_adapter"):
        gptq_(copy.deepcopy(model), NVFP4, [IDS])
    quantize_(model, NVFP4)
    assert len(packed(model)) == 7
    assert_same_bits(logits(model), expected)
    assert_same_bits(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("method", ["olora", "pissa"])
def test_an_initialization_that_rewrites_the_base_keeps_the_outputs(peft, method):
    expected = logits(model := aware(small()))
    assert relative_error(logits(with_lora(peft, model, init_lora_weights=method)), expected) < 1e-3


@pytest.mark.filterwarnings("ignore:.*has no packed form")
@pytest.mark.parametrize("method", ["IA3Config", "LoHaConfig", "VeraConfig"])
def test_other_methods_train_beside_the_rounded_weights_and_refuse_to_merge(peft, method):
    options = {"feedforward_modules": []} if method == "IA3Config" else {}
    model = peft.get_peft_model(aware(small()), getattr(peft, method)(target_modules=["q_proj", "v_proj"], **options))
    expected, before = train(model), snapshot(model)
    with pytest.raises(NotImplementedError, match="quantization-aware training"):
        model.merge_and_unload()
    assert snapshot(model) == before
    quantize_(model, MXFP4)
    assert relative_error(logits(model), expected) < 1e-4
