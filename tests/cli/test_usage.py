"""The lines that `mxquant quantize` prints after saving are run as they are, and must leave the weights packed."""

import itertools
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import encoder_folder, packed, tiny, word_tokenizer

from mxquant import cli


def quantize(capsys, *arguments):
    """The shell commands and the Python program that were printed."""
    assert cli.main(["quantize", *map(str, arguments)]) == 0
    printed = capsys.readouterr().out

    def section(title):
        lines = printed.partition(title)[2].splitlines()[1:]
        return [line.strip() for line in itertools.takewhile(lambda line: line.startswith(" "), lines)]

    return [shlex.split(line) for line in section("To run it")], "\n".join(section("To open it in Python"))


def run(program):
    exec(program, variables := {})
    return variables


def an_input(kind):
    if kind in ("vit", "resnet"):
        return pytest.importorskip("PIL.Image").new("RGB", (20, 20), "red")
    return np.sin(np.arange(4000, dtype=np.float32)) if kind == "wav2vec2" else "w3 w4 w5"


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("bert-classifier", None),
        ("bert-classifier", "compressed-tensors"),
        ("vit", None),
        ("vit", "compressed-tensors"),
        ("resnet", None),
        ("wav2vec2", None),
    ],
)
def test_a_pipeline_stays_packed(hf, tmp_path, capsys, kind, format):
    options = ["--format", format] if format else []
    commands, program = quantize(capsys, encoder_folder(kind, tmp_path / "dense"), tmp_path / "it's out", *options)
    pipe = run(program)["pipe"]
    assert 0 < pipe(an_input(kind))[0]["score"] <= 1
    assert packed(pipe.model) and commands == []


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_model_without_a_pipeline_is_loaded(hf, tmp_path, capsys, kind):
    variables = run(quantize(capsys, encoder_folder(kind, tmp_path / "dense"), tmp_path / "out")[1])
    assert packed(variables["model"]) and "pipe" not in variables


@pytest.mark.slow
def test_sentence_transformers_stays_packed(hf, oracle, tmp_path, capsys):
    dense = oracle("sentence_transformers").SentenceTransformer(str(encoder_folder("bert", tmp_path / "bert")))
    dense.save(str(tmp_path / "dense"), create_model_card=False)
    model = run(quantize(capsys, tmp_path / "dense", tmp_path / "out")[1])["model"]
    embeddings = [each.encode(["w3 w4 w5", "w9"], convert_to_tensor=True) for each in (dense, model)]
    assert packed(model) and torch.cosine_similarity(*embeddings).min() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--elem-dtype", "mxfp8", "--dtype", "bfloat16"]])
def test_sentence_transformers_opens_compressed_tensors(hf, oracle, tmp_path, capsys, options):
    load, folder = oracle("sentence_transformers").SentenceTransformer, encoder_folder("bert", tmp_path / "dense")
    quantize(capsys, folder, tmp_path / "out", "--format", "compressed-tensors", *options)
    embeddings = [load(str(each)).encode(["w3 w4 w5"], convert_to_tensor=True) for each in (folder, tmp_path / "out")]
    assert torch.cosine_similarity(*embeddings).min() > 0.99


def language_model(folder):
    tiny().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("options", "programs"),
    [
        (["--nvfp4"], ["mxquant", "vllm"]),
        (["--nvfp4", "--skip", "q_proj"], ["mxquant"]),  # vLLM cannot fuse a dense layer with packed ones.
        (["--elem-dtype", "int8"], ["mxquant"]),
    ],
)
def test_a_language_model_generates(hf, tmp_path, capsys, options, programs):
    commands, program = quantize(capsys, language_model(tmp_path / "dense"), tmp_path / "the result", *options)
    assert [command[0] for command in commands] == programs
    assert cli.main([*commands[0][1:], "--max-new-tokens", "2"]) == 0
    assert packed(run(program)["model"])


def test_vllm_loads_what_it_is_told_to_serve(hf, vllm, tmp_path, capsys):
    commands, _ = quantize(capsys, language_model(tmp_path / "dense"), tmp_path / "the result", "--nvfp4")
    assert commands[1][:2] == ["vllm", "serve"] and vllm.load(commands[1][2])


@pytest.mark.processes
def test_a_gguf_file_runs(hf, missing, tmp_path, capsys):
    from gguf_models import byte_level

    tokenizer = byte_level()
    tiny(vocab_size=len(tokenizer), max_position_embeddings=256).save_pretrained(tmp_path / "dense")
    tokenizer.save_pretrained(tmp_path / "dense")
    (ours, theirs), program = quantize(capsys, tmp_path / "dense", tmp_path / "a file.gguf", "--nvfp4")
    assert cli.main([*ours[1:], "--max-new-tokens", "2"]) == 0
    assert packed(run(program)["model"])
    if not (binary := Path(os.environ.get("LLAMA_CPP_LIB_PATH", ""), "../bin", theirs[0])).is_file():
        missing(f"{theirs[0]} is not beside LLAMA_CPP_LIB_PATH")
    one_turn = ["--single-turn", "--prompt", "a", "--predict", "2", "--threads", "1"]
    one_turn += ["--grammar", 'root ::= "ok"']  # A random model's bytes are not UTF-8, which llama-cli needs.
    subprocess.run([binary, *theirs[1:], *one_turn], check=True, stdin=subprocess.DEVNULL, timeout=120)
