"""The options that choose each layer's format, and --distill."""

import pytest
import torch
from gguf_models import byte_level
from tiny_models import packed, tiny

from mxquant import cli, compare
from mxquant.quantize.summary import bits_per_weight


@pytest.fixture(scope="module")
def dense(hf, tmp_path_factory):
    path = tmp_path_factory.mktemp("dense")
    tiny(dtype=torch.float32, vocab_size=640).save_pretrained(path)
    byte_level().save_pretrained(path)
    return path


@pytest.fixture
def quantize(dense, tmp_path, capsys):
    def run(options, out="out"):
        capsys.readouterr()
        return (cli.main(["quantize", str(dense), str(tmp_path / out), *options.split()]), *capsys.readouterr())

    return run


def test_size_bounds_the_files_and_beats_plain_rounding(quantize, hf, dense, tmp_path):
    status, out, _ = quantize("--size 100kB --no-gptq")
    assert status == 0 and "Chose " in out
    assert 85_000 < sum(file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")) <= 100_000
    assert quantize("--elem-dtype mxfp4", "plain")[0] == 0
    mixed, plain = hf.load(tmp_path / "out"), hf.load(tmp_path / "plain")
    assert mixed.lm_head.weight is mixed.model.embed_tokens.weight
    batches = [torch.arange(512).view(8, 64)]
    assert compare(hf.load(dense), mixed, batches).kl < 0.5 * compare(hf.load(dense), plain, batches).kl


@pytest.mark.parametrize("format", ["compressed-tensors", "gguf"])
def test_a_budget_chooses_only_what_the_format_holds(quantize, hf, tmp_path, format):
    status, out, _ = quantize(f"--bits 6 --no-gptq --format {format}")
    weights = list(packed(hf.load(tmp_path / "out")).values())
    assert status == 0 and f"in the {format} format" in out
    # Q5_0 takes 0.75 bits a value less in the file than in memory.
    saved = 0.75 * sum(weight.numel() for weight in weights if weight.format.q5_0) / sum(map(torch.numel, weights))
    assert len({weight.elem_dtype for weight in weights}) >= 2 and 5 < bits_per_weight(weights) - saved <= 6


def test_head_and_skip(quantize, hf, tmp_path):
    assert (
        quantize(r"--no-gptq --head int8 --skip down_proj --skip layers.0.*_attn --skip re:.*\.1\.mlp\.up_proj")[0] == 0
    )
    types = {name.removeprefix("model."): w.elem_dtype for name, w in packed(hf.load(tmp_path / "out")).items()}
    layers = ["0.mlp.gate", "0.mlp.up", "1.mlp.gate", *(f"1.self_attn.{letter}" for letter in "qkvo")]
    assert types == {"embed_tokens.weight": "int8"} | {f"layers.{name}_proj.weight": "fp4_e2m1" for name in layers}


def test_distill(quantize, hf, dense, tmp_path):
    status, out, _ = quantize("--elem-dtype mxfp4 --gptq --distill --calibration-tokens 2048")
    assert status == 0 and "held-out KL divergence" in out and "compressed-tensors" in out
    assert quantize("--elem-dtype mxfp4", "plain")[0] == 0
    batches = [torch.arange(512).view(8, 64)]
    tuned, plain = (compare(hf.load(dense), hf.load(tmp_path / name), batches).kl for name in ("out", "plain"))
    assert tuned < 0.9 * plain


def test_generate_within_a_budget(dense, capsys):
    assert cli.main(["generate", str(dense), "Hello", "--raw", "--bits", "6.5", "--max-new-tokens", "2"]) == 0
    assert 6 < float(capsys.readouterr().err.split(" bits a value")[0].split()[-1]) <= 6.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--size 10kB", "the smallest possible size is"),
        ("--bits 4", "at 4.25 bits a weight"),
        ("--bits 5 --nvfp4", "leave out --nvfp4"),
        ("--skip proj", "--skip proj matches no layer"),
        ("--skip re:(", "not a valid regular expression"),
        ("--calibration-tokens 512 --bits 5 --no-gptq", "no effect without --gptq"),
        ("--distill --elem-dtype fp6_e3m2 --format gguf", "gguf cannot express"),
        ("--bits 5 --hadamard --format gguf", "gguf cannot express"),
    ],
)
def test_mistakes_are_refused_before_any_text_is_written(quantize, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr("mxquant.hf.workflow.tokens.sample")
    status, out, err = quantize(options)
    assert (status, out) == (1, "") and message in err.splitlines()[-1] and not list(tmp_path.iterdir())
