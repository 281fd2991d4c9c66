"""What a user saved with release 2518dcc still opens, and gives the same results. make_2518dcc.py wrote the files."""

import copy
import json
from pathlib import Path

import pytest
import torch
from gguf_models import TEXTS
from release_checks import assert_fields, assert_open_alone, saved_again
from release_records import describe_model, describe_state, fields, mlp
from safetensors.torch import load_file
from tiny_models import IDS, logits, packed

from mxquant import MXConfig, MXTensor, quantize_

FOLDER = Path(__file__).parent / "2518dcc"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
OUTPUTS = load_file(FOLDER / "outputs.safetensors")

RESULTS = ["summary", "gptq_summary", "distill_summary", "report", "report_layer", "fuse_summary"]
HF_MODELS = ["hf_fused", "hf_experts"]
PEFT_MODELS = ["peft_lora", "peft_vera", "peft_experts"]


def opened(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_model(model, name):
    assert describe_model(model) == EXPECTED[name]
    wanted = OUTPUTS[name]  # Backends add up in different orders, so results match closely and not exactly.
    torch.testing.assert_close(logits(model).float()[..., : wanted.shape[-1]], wanted, rtol=1e-3, atol=5e-4)


@pytest.mark.parametrize("name", RESULTS)
def test_results_open_and_save_again(request, name):
    if name == "fuse_summary":
        request.getfixturevalue("hf")
    values = opened(name)
    assert_fields(fields(values), [record["fields"] for record in EXPECTED[name]])
    assert list(map(repr, values)) == [record["repr"] for record in EXPECTED[name]]
    assert saved_again(values) == values
    with torch.serialization.safe_globals([type(values[0]), *map(type, opened("report_layer"))]):
        assert torch.load(FOLDER / f"{name}.pt", weights_only=True) == values


def test_a_recipe_opens_from_a_pickle_and_from_json():
    from torchao.core.config import config_from_dict

    (recipe,) = opened("recipe")
    assert repr(recipe) == EXPECTED["recipe"][0]["repr"]
    assert config_from_dict(json.loads((FOLDER / "recipe.json").read_text())) == recipe == saved_again(recipe)
    summary = quantize_(mlp(), recipe)
    assert len(summary.quantized) == 3 and 5 < summary.bits_per_weight <= 6


def test_a_gguf_file(hf, tmp_path):
    assert_model(model := hf.load(FOLDER / "model.gguf"), "model.gguf")
    assert model.generation_config.temperature == 0.25
    with pytest.raises(ValueError, match="skip the NVFP4 tensor scale"):  # That release wrote it with a warning.
        hf.save(model, tmp_path / "again.gguf")
    down = model.model.layers[0].mlp.down_proj
    down.weight = torch.nn.Parameter(down.weight.dequantize())
    hf.save(model, tmp_path / "again.gguf")  # It takes the tokenizer from the first file.
    for file in FOLDER / "model.gguf", tmp_path / "again.gguf":
        assert hf.workflow.SourceModel(file).tokenizer(TEXTS[0])["input_ids"] == EXPECTED["gguf_tokens"]


@pytest.mark.parametrize("name", ["nvfp4_experts_mxquant", "nvfp4_experts_compressed_tensors"])
def test_experts_keep_their_own_tensor_scales(hf, name):
    assert_model(model := hf.load(FOLDER / name), name)
    assert model.model.layers[0].mlp.experts.down_proj.tensor_scale.unique().numel() == 2


def test_a_state_dict_of_such_experts():
    state = torch.load(FOLDER / "nvfp4_experts_state.pt", weights_only=True)
    assert describe_state(state) == EXPECTED["nvfp4_experts_state"]


@pytest.mark.parametrize("name", HF_MODELS)
def test_whole_models_open_and_save_again(hf, name, tmp_path):
    assert_model(model := opened(name), name)
    assert_model(saved_again(model), name)
    assert "weight=" in repr(model)
    hf.save(model, tmp_path, "mxquant")
    assert_model(hf.load(tmp_path), name)


def test_a_fused_model_is_still_fused(hf):
    for model in opened("hf_fused"), saved_again(opened("hf_fused")), copy.deepcopy(opened("hf_fused")):
        model.model.layers[0].register_forward_hook(lambda *_: None)  # A fused model counts such a call as unfused.
        model.generate(IDS[:1], max_new_tokens=2, min_new_tokens=2)
        assert model.model.forward.unfused_calls.total() == 2


def test_a_model_in_quantization_aware_training_trains_and_can_be_packed(hf):
    for model in opened("training_nvfp4"), saved_again(opened("training_nvfp4")):
        assert_model(model, "training_nvfp4")
        model(IDS, labels=IDS).loss.backward()
        assert model.model.layers[0].mlp.experts.down_proj.grad.any()
        trained = logits(model)
        quantize_(model, MXConfig(round_scales_to_power_of_2=False))
        assert len(packed(model)) == 6 and torch.equal(logits(model), trained)


@pytest.mark.filterwarnings("ignore:merging into", "ignore:.*has no packed form")
@pytest.mark.parametrize("name", PEFT_MODELS)
def test_peft_models_open_and_merge(hf, oracle, name):
    oracle("peft")
    assert_model(model := opened(name), name)
    assert_model(saved_again(model), name)
    assert isinstance(model.merge_and_unload().model.layers[0].self_attn.q_proj.weight, MXTensor)


@pytest.mark.processes
def test_pickles_open_in_a_new_process_after_importing_mxquant_alone(hf, oracle, tmp_path):
    oracle("peft")
    assert_open_alone(FOLDER, [*RESULTS, "recipe", *HF_MODELS, "training_nvfp4", "peft_lora"], tmp_path)
