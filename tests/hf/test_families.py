"""`hf.quantize` and the exports on the families that differ most from Llama, and on their multimodal checkpoints."""

import json

import pytest
import torch
from family_models import WRAPPERS, dense_model, image_prompt, long_logits
from gguf_models import MXFP4, TEXTS, byte_level
from tiny_models import packed, tiny

from mxquant import cli

TEXT_ONLY = ["SmolLM3", "Olmo2", "Olmo3", "Phi3", "Gemma4Unified"]


@pytest.fixture
def checkpoint(hf, tmp_path):
    """A family's dense folder, which is multimodal if the published ones are."""

    def save(family, dtype=torch.float32, **changes):
        model = dense_model(family, dtype, multimodal=family in WRAPPERS, **changes)
        for part in model, byte_level():
            part.save_pretrained(tmp_path / "dense")
        return model, tmp_path / "dense"

    return save


def error(model, dense):
    return float((long_logits(model) - long_logits(dense)).norm() / long_logits(dense).norm())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["SmolLM3", "Olmo3", "Phi3", "Ministral3", "Gemma3", "Gemma4", "Qwen3_5Moe"])
def test_calibration_loses_less_than_rounding(hf, checkpoint, tmp_path, family):
    dense, folder = checkpoint(family)
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS) * 8, encoding="utf-8")
    ids = torch.tensor([byte_level()(text.read_text(encoding="utf-8")).input_ids[:256]])
    rounded = hf.quantize(folder, MXFP4)
    calibrated = hf.quantize(folder, MXFP4, gptq=True, text=text, calibration_tokens=512)
    assert packed(calibrated).keys() == packed(rounded).keys()
    with torch.no_grad():
        errors = [float((model(ids).logits - dense(ids).logits).norm()) for model in (calibrated, rounded)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the file (holds the language model|declares a context)")
@pytest.mark.parametrize("family", ["Olmo3", "Phi3", "Gemma3", "Gemma4", "Qwen3_5Moe"])
def test_a_budget_is_the_size_of_the_gguf_file(hf, checkpoint, tmp_path, family):
    (_, folder), file = checkpoint(family), tmp_path / "model.gguf"
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS) * 4, encoding="utf-8")
    size = int(1.2 * hf.save(hf.quantize(folder, MXFP4, head="fp4_e2m1", format="gguf"), file).nbytes)
    model = hf.quantize(folder, format="gguf", max_bytes=size, gptq=False, text=text)
    assert 0.9 * size < hf.save(model, file).nbytes <= size


@pytest.mark.slow
@pytest.mark.parametrize("family", [*TEXT_ONLY, *WRAPPERS])
def test_compressed_tensors_loads_in_transformers(hf, oracle, checkpoint, tmp_path, family):
    oracle("compressed_tensors")
    # transformers cannot load Gemma 4's packed experts, and the rows of its tiny patch embedding are no whole blocks.
    changes, skip = ({"enable_moe_block": False}, ["input_proj"]) if family == "Gemma4" else ({}, [])
    dense, folder = checkpoint(family, torch.bfloat16, **changes)
    model = hf.quantize(folder, MXFP4, skip=skip)
    small = ("in_proj_a", "in_proj_b", "router", "mlp.gate.", "shared_expert_gate", "conv1d", "projector", "embed_")
    assert packed(model) and not [name for name in packed(model) if any(part in name for part in small)]
    assert hf.save(model, tmp_path / "packed").format == "compressed-tensors"
    with torch.compiler.set_stance("force_eager"):
        stock = type(dense).from_pretrained(tmp_path / "packed")
        assert error(stock, model) < 0.25 * error(dense, model)
    loaded = hf.load(tmp_path / "packed")
    assert torch.equal(long_logits(loaded), long_logits(model))
    if family in WRAPPERS:
        assert torch.equal(loaded(**image_prompt(family)).logits, model(**image_prompt(family)).logits)


def test_the_command_says_that_the_vision_tower_is_left_out(hf, checkpoint, tmp_path, capsys):
    (_, folder), file = checkpoint("Qwen3_5"), tmp_path / "model.gguf"
    assert cli.main(["quantize", str(folder), str(file), "--elem-dtype", "mxfp4"]) == 0
    assert "the vision tower and any other encoder are left out: model.visual" in capsys.readouterr().err
    assert type(hf.load(file)).__name__ == "Qwen3_5ForCausalLM"


def test_end_tokens_come_from_the_text_config_without_a_generation_config(hf, checkpoint):
    _, folder = checkpoint("Qwen3_5", eos_token_id=7)
    (folder / "generation_config.json").unlink()
    assert hf.load(folder).generation_config.eos_token_id == 7


@pytest.mark.parametrize("flags", [[], ["--elem-dtype", "mxfp4"], ["--bits", "5"]])
def test_another_family_is_refused_from_its_config_alone(hf, tmp_path, capsys, flags):
    config = tiny("gpt2").config.to_diff_dict() | {"architectures": ["GPT2LMHeadModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli.main(["quantize", str(tmp_path), str(tmp_path / "model.gguf"), *flags]) == 1
    message = capsys.readouterr().err
    assert "of Llama, Mistral, " in message and "Qwen3_5Moe, not for GPT2LMHeadModel" in message
