import json
import os
import signal

import pytest
from gguf_models import byte_level
from tiny_models import contents, snapshot, tiny

from mxquant import MXConfig, cli, quantize_


@pytest.fixture(scope="module")
def source(oracle, tmp_path_factory):
    transformers, tokenizers = oracle("transformers"), oracle("tokenizers")
    folder = tmp_path_factory.mktemp("source")
    tiny().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    transformers.utils.logging.enable_progress_bar()
    return folder


def run(*arguments):
    return cli.main([str(argument) for argument in arguments])


def test_quantize_then_generate(source, tmp_path, capsys):
    from mxquant import hf

    out = tmp_path / "deep" / "out"
    assert run("quantize", source, out, "--elem-dtype", "fp6_e3m2") == 0
    printed = capsys.readouterr()
    assert "Quantized 14 weights to 6.25 bits a value" in printed.out and "20/20" in printed.err
    assert "mxquant format" in printed.out and "not support MXFP6 e3m2" in printed.out
    quantize_(model := tiny(), MXConfig(elem_dtype="fp6_e3m2"))
    assert snapshot(hf.load(out)) == snapshot(model)
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()

    assert run("generate", source, "w3 w4", "--max-new-tokens", 6, "--elem-dtype", "fp6_e3m2") == 0
    expected = capsys.readouterr().out
    assert run("generate", out, "w3 w4", "--max-new-tokens", 6) == 0
    printed = capsys.readouterr()
    assert printed.out == expected and "w" in expected and "15 weights at 6.40 bits" in printed.err


def test_nothing_is_overwritten_unasked(source, tmp_path, capsys):
    assert run("quantize", source, tmp_path, "--elem-dtype", "mxfp4") == 0
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mxfp4-pack-quantized"
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "chat_template.jinja").write_text("another model's")
    before = contents(tmp_path), contents(source)
    for arguments, message in [
        ((source, tmp_path), "pass --overwrite"),
        ((source, tmp_path / "notes.txt", "--overwrite"), "is a file"),
        ((source, source, "--overwrite"), "is the model itself"),
        ((source, tmp_path, "--overwrite", "--block-size", 64, "--format", "compressed-tensors"), "cannot express"),
        ((tmp_path, tmp_path / "twice"), "no dense weights to quantize"),
        ((tmp_path / "absent", tmp_path / "new"), "there is no folder"),
    ]:
        assert run("quantize", *arguments) == 1
        assert message in capsys.readouterr().err
        assert (contents(tmp_path), contents(source)) == before
    assert run("quantize", source, tmp_path, "--overwrite", "--nvfp4") == 0
    assert "nvfp4" in (tmp_path / "config.json").read_text()
    assert contents(tmp_path).keys() == before[0].keys() - {"chat_template.jinja"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(source, tmp_path, monkeypatch, number):
    from mxquant.hf.models import saving

    write = saving._write_weights

    def interrupted(*arguments):
        write(*arguments)
        # What a kill that cannot be caught would leave at this point.
        assert [file.name for file in tmp_path.rglob("*.safetensors")] and not list(tmp_path.rglob("config.json"))
        assert not (tmp_path / "out").exists()
        os.kill(os.getpid(), number)

    monkeypatch.setattr(saving, "_write_weights", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    try:
        status = run("quantize", source, tmp_path / "out", "--elem-dtype", "mxfp4")
    except SystemExit as stop:
        status = stop.code
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 128 + number and list(tmp_path.iterdir()) == []


def test_every_format_of_the_table_can_be_asked_for(hf, tmp_path):
    tiny("gpt_oss", vocab_size=640).save_pretrained(tmp_path / "dense")
    byte_level().save_pretrained(tmp_path / "dense")
    for name in hf.formats.WRITERS:
        format = hf.formats.FORMATS[name]
        status = cli.main(["quantize", str(tmp_path / "dense"), str(tmp_path / name), "--format", name, "--no-gptq"])
        if name == "compressed-tensors":  # It has no layout for these experts.
            assert status == 1
            continue
        assert format.recognises(hf.folder.location.Location(tmp_path / name))
        assert hf.load(tmp_path / name).model.layers[0].mlp.experts.down_proj.elem_dtype == "fp4_e2m1"
