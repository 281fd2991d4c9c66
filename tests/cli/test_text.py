"""Text for calibration, and the commands that read it."""

import codecs
import os
import random
import tracemalloc

import pytest
import torch
from tiny_models import packed, snapshot, tiny

from mxquant import MXConfig, cli, compare, gptq_
from mxquant._torchao import FqnToConfig
from mxquant.accuracy import budget

pytest.importorskip("transformers")
from mxquant.hf.workflow import text as text_files
from mxquant.hf.workflow import tokens

TEXT = "Café — one line.\n\n二行目 🙂\n"
WORDS = ["<unk>", "<s>", "</s>", *(f"w{i}" for i in range(93))]


def read_text(*arguments):
    return text_files.read_text(*arguments).content


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [*((mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")), ("", "utf-32")],
)
def test_encodings_and_line_ends_read_alike(tmp_path, mark, encoding, newline):
    (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["“Quoted,” she said. ", "二行目 🙂\n", "x[i] |= {*a} ^ ~b; // <&>\n"])
def test_text_of_other_kinds(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes((text * 50).encode(encoding))
    assert read_text(tmp_path / "text") == text * 50


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            "Café au lait".encode("cp1252"),
            r"is not UTF-8 text \(invalid continuation byte at the end of b'Caf\\xe9'\); save it as UTF-8",
        ),
        (codecs.BOM_UTF16_LE + b"a\0b", r"is not UTF-16-LE text \(truncated"),
        (bytes(64), "holds NUL characters"),
        ("二行目 🙂\n".encode("utf-16-le"), "is not UTF-8 text"),  # without a byte order mark
    ],
)
def test_what_is_not_text(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_characters_and_line_ends_may_straddle_reads(tmp_path, encoding, shift):
    text = "a" * shift + "🙂 二\n" * 20_000
    (tmp_path / "text").write_text(text, encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"word " * 20_000 + b"\xe9 ", r"not UTF-8 text \(.* word \\xe9"),
        (b"word " * 20_000 + b"\0", "NUL"),
        (b"word " * 99 + b"\0", "NUL"),
        ("Le café est très bon, à côté de la forêt.\n".encode("cp1252") * 40, "not UTF-8"),
        ("Это обычный русский текст.\n".encode("cp1251") * 40, "not UTF-8"),
    ],
    ids=range(5),
)
def test_bad_bytes_anywhere_are_never_read_as_something_else(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text")


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode("utf-16"))
    os.close(writer)
    assert read_text(f"/dev/fd/{reader}") == TEXT
    os.close(reader)


def test_a_large_file_costs_memory_for_the_tokens_used(tmp_path):
    with (tmp_path / "text").open("w") as stream:
        stream.writelines(f"{part} " * 333_333 for part in range(10, 70))  # 60 MB
    lengths = []

    def tokenizer(text, **options):
        lengths.append(len(text))
        return {"input_ids": [int(word) if word.isdigit() else 0 for word in text.split()[::8]]}

    tokenizer.bos_token_id = None
    tracemalloc.start()
    try:
        text = read_text(tmp_path / "text", 163_840)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15e6 and len(text) > 16 * 163_840
    found = tokens.windows(text, tokenizer, 320, 64)
    assert max(lengths) < 2**16 and {int(window.median()) for window in found} == set(range(10, 70))


def make_tokenizer(oracle, bos=False):
    tokenizers = oracle("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if bos:
        words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return oracle("transformers").PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("repeats", [10, 1700])
def test_windows_are_spread_over_the_text(oracle, bos, repeats):
    text = "".join(f"w{i} " * repeats for i in range(10, 90))
    found = tokens.windows(text, make_tokenizer(oracle, bos), 4, 11)
    assert [window.shape for window in found] == [(1, 11)] * 4
    assert [window[0, 0] == 1 for window in found] == [bos] * 4
    places = [int(WORDS[window[0, 3]][1:]) for window in found]
    assert places == sorted(set(places)) and places[0] == 10 and places[-1] > 50


def test_samples_are_varied_repeatable_and_leave_no_trace(oracle):
    tokenizer, model = make_tokenizer(oracle, bos=True), tiny(dtype=torch.float32).train()
    model.generation_config.update(top_k=1, do_sample=True, eos_token_id=[2, 7])
    state = torch.get_rng_state()
    first, again, other = (torch.cat(tokens.sample(model, tokenizer, 256, seed)) for seed in (0, 0, 1))
    assert first.shape == (4, 64) and (first[:, 0] == 1).all() and not torch.isin(first, torch.tensor([2, 7])).any()
    assert torch.equal(first, again) and not torch.equal(first, other) and len(first.unique()) > 60
    assert torch.equal(torch.get_rng_state(), state) and model.training and model.generation_config.top_k == 1


@pytest.fixture(scope="module")
def files(hf, oracle, tmp_path_factory):
    """A folder with a small model in `dense`, and text in `text`, `utf16`, `short` and `empty`.

    The model in `narrow`, and its quantized copy, know only the first 16 of the tokenizer's ids.
    """
    path = tmp_path_factory.mktemp("calibration")
    make_tokenizer(oracle).save_pretrained(path / "dense")
    tiny(dtype=torch.float32, num_hidden_layers=1).save_pretrained(path / "dense")
    tokenizer = make_tokenizer(oracle)
    tokenizer.add_tokens(["The"])
    tokenizer.save_pretrained(path / "narrow")
    tiny(vocab_size=16, num_hidden_layers=1).save_pretrained(path / "narrow")
    hf.save(hf.load(path / "narrow", MXConfig()), path / "narrow-mxfp4")
    text = "\n".join(random.Random(0).choices(WORDS[3:20], k=1100))
    (path / "text").write_text(text)
    (path / "utf16").write_text(text, encoding="utf-16", newline="\r\n")
    (path / "short").write_text("w1 w2 w3")
    (path / "empty").touch()
    return path


@pytest.fixture
def mxquant(files, capsys, monkeypatch):
    monkeypatch.chdir(files)

    def run(command, *more):
        capsys.readouterr()
        return (cli.main([*command.split(), *map(str, more)]), *capsys.readouterr())

    return run


def test_quantize_with_a_text_and_then_eval(mxquant, hf, oracle, tmp_path):
    status, out, err = mxquant(
        "quantize dense --elem-dtype mxfp4 --gptq --text utf16 --calibration-tokens 16384", tmp_path / "out"
    )
    assert status == 0 and "Quantized 7 weights" in out and "compressed-tensors" in out
    assert "Using 1088 tokens, not 16384: utf16 has no more" in err
    dense, expected = hf.load("dense"), hf.load("dense")
    batches = tokens.windows(read_text("text"), make_tokenizer(oracle), 99, 64)
    gptq_(expected, MXConfig(), [torch.cat(batches)])
    loaded = packed(hf.load(tmp_path / "out"))
    assert len(loaded) == 7 and all(torch.equal(loaded[k].qdata, w.qdata) for k, w in packed(expected).items())

    status, out, _ = mxquant("eval --text text --layers 3 dense", tmp_path / "out", "--plot", tmp_path / "plot.png")
    assert (status, out) == (0, f"Scored on 1088 tokens of text\n{compare(dense, expected, batches).table(3)}\n")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "is already quantized" in mxquant("eval", tmp_path / "out")[2]


@pytest.mark.parametrize("large", [False, True])
def test_quantize_without_a_text(mxquant, hf, oracle, tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr("mxquant.hf.workflow.source._SMALL_MODEL", 0)
    assert mxquant("quantize dense --gptq --hadamard --calibration-tokens 256", tmp_path / "out")[0] == 0
    expected = hf.load("dense")
    layers = budget.NVFP4 if large else budget.MXINT8
    writer = hf.load("dense", FqnToConfig({"re:.*_proj": layers, "lm_head": budget.MXINT8}))
    hf.fuse_(writer)
    gptq_(expected, MXConfig(hadamard=True), [torch.cat(tokens.sample(writer, make_tokenizer(oracle), 256))])
    assert snapshot(hf.load(tmp_path / "out")) == snapshot(expected)


def test_eval_quantizes_a_copy(mxquant):
    def kl(options):
        status, out, _ = mxquant(f"eval dense --tokens 256 {options}")
        assert status == 0
        return float(out.split("KL divergence")[1].split()[0]), out.splitlines()[0]

    (plain, _), (calibrated, heading) = kl("--text text --elem-dtype mxfp4"), kl("--text text")
    assert calibrated < 0.6 * plain and heading == "Scored on 256 tokens of the second half of text"
    wide, heading = kl("--elem-dtype int8")
    assert wide < 0.1 * plain and heading == "Scored on 256 tokens of text that the model wrote"


def test_tokens_beyond_the_vocabulary_do_no_harm_unused(mxquant):
    assert mxquant("generate narrow w12 --max-new-tokens 2")[0] == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize dense out --gptq --text short", "short is too short: it has 3 tokens, and at least 512 are needed"),
        ("quantize dense out --gptq --text empty", "empty is too short: it has 0 tokens"),
        ("quantize dense out --gptq --text absent", "No such file or directory: 'absent'"),
        ("quantize dense out --nvfp4 --text text", "--text text has no effect without --gptq"),
        ("quantize dense out --gptq --hadamard --format gguf", "gguf cannot express"),
        ("eval dense --gptq --text short", "the second half of short is too short"),
        ("generate narrow w13", "the prompt gives the token 'w13' with id 16, but the model's vocabulary ends at 15"),
        ("eval narrow --text text", "text gives the token 'w16' with id 19"),
        ("eval narrow", "the text that starts the samples gives the token 'The' with id 96"),
        ("quantize narrow out --gptq --text text", "vocabulary ends at 15; use the model's own tokenizer"),
        ("quantize narrow out --gptq", "vocabulary ends at 15; use the model's own tokenizer"),
        ("eval dense narrow-mxfp4", "narrow-mxfp4 was not made from dense: their vocabularies have 16 and 96 tokens"),
        ("eval dense dense", "dense is not quantized"),
        ("eval dense other --hadamard", "other is scored as it is"),
        ("eval dense other --calibration-tokens 512", "other is scored as it is"),
        ("eval dense --plot plot.txt", "must end in .png, .svg or .pdf"),
        ("eval dense --plot absent/plot.png", "there is no folder absent"),
    ],
)
def test_mistakes(mxquant, files, command, message):
    status, out, err = mxquant(command)
    assert (status, out) == (1, "") and message in err.splitlines()[-1] and not (files / "out").exists()
