"""The defaults, budgets and calibration of models that are not causal language models."""

import pytest
import torch
from helpers import relative_error
from tiny_models import IDS, encoder_folder, packed, snapshot

from mxquant import cli
from mxquant.hf.workflow import encoders
from mxquant.hf.workflow.text import Text
from mxquant.quantize import model_bytes

INPUTS = {
    "bert": {"input_ids": IDS},
    "t5": {"input_ids": IDS, "decoder_input_ids": IDS},
    "resnet": {"pixel_values": torch.linspace(-1, 1, 768).sin().view(1, 3, 16, 16)},
    "wav2vec2": {"input_values": torch.arange(4000.0).sin()[None]},
}
WORDS = " ".join(f"w{3 + i * i % 89}" for i in range(6000))


@torch.no_grad()
def error(model, dense, kind):
    return relative_error(model(**INPUTS[kind])[0], dense(**INPUTS[kind])[0])


@pytest.mark.parametrize(
    ("kind", "is_packed", "is_dense"),
    [
        ("bert", "embeddings.word_embeddings", "embeddings.token_type_embeddings"),
        ("t5", "shared", "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
        ("resnet", "resnet.encoder.stages.0.layers.0.layer.1.convolution", "classifier.1"),
        ("wav2vec2", "wav2vec2.feature_extractor.conv_layers.1.conv", "classifier"),
    ],
)
def test_the_default_packs_embeddings_and_convolutions(hf, tmp_path, kind, is_packed, is_dense):
    model = hf.quantize(folder := encoder_folder(kind, tmp_path / "dense"))
    dense = hf.load(folder)
    assert f"{is_packed}.weight" in packed(model) and f"{is_dense}.weight" in model.state_dict().keys() - packed(model)
    assert {weight.elem_dtype for weight in packed(model).values()} == {"int8"}
    assert 0 < error(model, dense, kind) < 0.03 and model_bytes(model) < 0.55 * model_bytes(dense)
    hf.save(model, tmp_path / "out")
    assert snapshot(hf.load(tmp_path / "out")) == snapshot(model)


def test_the_small_convolutions_of_a_large_model_stay_dense(oracle):
    transformers = oracle("transformers")
    with torch.device("meta"):
        resnet50 = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    picks = encoders.filter_fn(resnet50, None)
    convolutions = {name: module for name, module in resnet50.named_modules() if name.endswith(".convolution")}
    assert not any(picks(module, name) for name, module in convolutions.items() if "stages.0" in name)
    assert all(picks(module, name) for name, module in convolutions.items() if "stages.2" in name)


def test_a_named_format_is_exactly_that(hf, tmp_path):
    folder = encoder_folder("bert", tmp_path)
    assert snapshot(hf.quantize(folder, "mxfp4")) == snapshot(hf.load(folder, "mxfp4"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_the_command_calibrates_and_keeps_a_budget(hf, tmp_path, capsys, kind):
    folder, text = encoder_folder(kind, tmp_path / "dense"), tmp_path / "text"
    text.write_text(WORDS)

    def quantized(name, *options):
        assert cli.main(["quantize", str(folder), str(tmp_path / name), *options]) == 0
        return hf.load(tmp_path / name)

    calibrated = quantized("gptq", "--nvfp4", "--gptq", "--text", str(text), "--calibration-tokens", "2048")
    assert error(calibrated, hf.load(folder), kind) < error(quantized("plain", "--nvfp4"), hf.load(folder), kind)
    weights = packed(quantized("budget", "--bits", "6")).values()  # on the built-in text
    assert 5.5 < 8 * sum(w.nbytes for w in weights) / sum(w.numel() for w in weights) <= 6
    assert cli.main(["eval", str(folder), str(tmp_path / "budget"), "--tokens", "512"]) == 0
    assert "Output error" in capsys.readouterr().out


def test_calibration_sequences_have_the_special_tokens_and_fit(hf, oracle, tmp_path):
    folder = encoder_folder("bert", tmp_path)
    tokenizer = oracle("transformers").AutoTokenizer.from_pretrained(folder)
    batches = [batch["input_ids"] for batch in encoders.batches(hf.load(folder), tokenizer, Text(WORDS, "it"), 1536)]
    assert [ids.shape[1] for ids in batches] == [16, 62, 62]
    assert all((ids[:, 0] == 1).all() and (ids[:, -1] == 2).all() and (ids[:, 1:-1] > 2).all() for ids in batches)


def test_a_vision_model_is_not_calibrated_on_text(hf, tmp_path):
    with pytest.raises(ValueError, match=r"needs other inputs than text; call .* from Python"):
        hf.quantize(encoder_folder("vit", tmp_path), bits=6)
