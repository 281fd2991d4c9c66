"""The commands with `--device cuda`, on a tiny model."""

import io
import sys

import pytest
import torch
from gguf_models import byte_level
from helpers import relative_error
from tiny_models import logits, packed, tiny

from mxquant import cli

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def source(hf, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_level()
    tiny(vocab_size=len(tokenizer), eos_token_id=None, max_position_embeddings=128).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run(*arguments):
    assert cli.main([*map(str, arguments), "--device", "cuda"]) == 0


@pytest.mark.parametrize("options", ["", "--bits 6", "--nvfp4 --activation-dtype fp4_e2m1 --gptq"])
def test_quantize_calibrates_on_the_gpu(hf, source, tmp_path, options):
    run("quantize", source, tmp_path / "out", "--calibration-tokens", 1024, *options.split())
    model, dense = hf.load(str(tmp_path / "out")), tiny().from_pretrained(source)
    assert packed(model) and relative_error(logits(model), logits(dense)) < 0.7


def test_eval(source, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 100)
    run("eval", source, "--text", text, "--tokens", 256, "--no-gptq")
    assert "KL" in capsys.readouterr().out


@pytest.mark.parametrize("options", ["", "--cache mxint8"])
def test_chat_answers_each_turn(source, monkeypatch, capsys, options):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore\n"))
    run("chat", source, "--max-new-tokens", 5, *options.split())
    assert capsys.readouterr().err.count("5 tokens") == 2
