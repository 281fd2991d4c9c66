"""The tokenizer in a GGUF file: its keys, what is refused, and reading it back."""

import pytest
from gguf_models import TEMPLATE, TEXTS, build, byte_level, sentencepiece
from tiny_models import contents


@pytest.fixture(scope="module")
def vocabulary(hf, oracle):
    oracle("gguf")
    from mxquant.hf.formats.gguf import vocabulary

    return vocabulary


def test_the_pre_tokenizer_is_named_by_its_splits(vocabulary, oracle):
    pre, regex = oracle("tokenizers").pre_tokenizers, oracle("tokenizers").Regex

    def split(pattern):
        return pre.Sequence([pre.Split(regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)])

    def name(*args):
        return vocabulary.to_keys(byte_level(*args), 640, [])["tokenizer.ggml.pre"]

    # tiktoken's spelling of Llama 3's pattern
    llama = (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    )
    assert name() == "gpt-2"
    assert name(pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(False)])) == "smollm"
    assert (name(split(llama), True), name(split(llama)), name(split(llama.replace("{1,3}", "")))) == (
        "llama-bpe",
        "dbrx",
        "qwen2",
    )
    for unknown in pre.ByteLevel(True), split(llama.replace("{1,3}", "{1,4}")), split(llama.replace("?i:", "?:")):
        with pytest.raises(ValueError, match="like none of these pre-tokenizers"):
            name(unknown)


def test_tokenizers_that_are_refused(hf, oracle, tmp_path):
    oracle("gguf")
    tokenizers, model = oracle("tokenizers"), build(eos_token_id=None, num_hidden_layers=1)
    folding, stripping, words, trimming = byte_level(), byte_level(), byte_level(), byte_level()
    trimming.backend_tokenizer.normalizer = tokenizers.normalizers.Strip(right=False)
    folding.backend_tokenizer.normalizer = tokenizers.normalizers.NFKC()
    stripping.add_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    words.backend_tokenizer.model = tokenizers.models.WordLevel({"a": 0}, unk_token="a")
    for tokenizer, error, message in [
        (None, ValueError, "pass it as tokenizer="),
        ("gpt2", TypeError, "must be a transformers tokenizer"),
        (folding, ValueError, "cannot tokenize as this tokenizer does"),
        (stripping, ValueError, "sets for '<mask>'"),
        (words, ValueError, "this tokenizer is WordLevel"),
        (sentencepiece(legacy=False), ValueError, "around special tokens.*prefix_space='never'"),
        (sentencepiece(chat_template="<s> [INST] {{ messages[0].content }}"), ValueError, "in a chat prompt"),
        (byte_level(add_bos_token=True, chat_template="{{ messages[0].content }}"), ValueError, "adds that token"),
        (byte_level(add_eos_token=True), ValueError, "in a chat prompt.*adds that token"),
        (trimming, ValueError, "in text with spaces at its ends"),
        (byte_level(eos_token=None), ValueError, "set the tokenizer's eos_token"),
    ]:
        with pytest.raises(error, match=message):
            hf.save(model, tmp_path / "model.gguf", tokenizer=tokenizer)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("name", "choice", "message"),
    [("out", "never", "no effect without"), ("a.gguf", "first", "prefix_space"), ("a.gguf", "never", "does not apply")],
)
def test_a_prefix_space_that_would_do_nothing_is_refused(hf, tmp_path, name, choice, message):
    with pytest.raises(ValueError, match=message):
        hf.save(build(num_hidden_layers=1), tmp_path / name, tokenizer=byte_level(), prefix_space=choice)


def composing():
    import tokenizers

    (tokenizer := byte_level(add_bos_token=True)).backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    return tokenizer


@pytest.mark.parametrize("make", [sentencepiece, lambda: sentencepiece(add_prefix_space=False), composing])
def test_the_tokenizer_is_read_back(vocabulary, make):
    (original := make()).add_tokens(["<think>"])
    original.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    keys = vocabulary.to_keys(original, 640, [])
    assert keys["tokenizer.chat_template.tool_use"] == "tools"
    loaded, chat = vocabulary.from_keys(keys), [{"role": "user", "content": "Hi <think>"}]
    assert loaded(TEXTS)["input_ids"] == (ids := original(TEXTS)["input_ids"])
    assert loaded.batch_decode(ids, skip_special_tokens=True) == TEXTS
    awkward = [" a", "a</s>b", "<s> a <think> b", "cafe\u0301"]
    assert loaded(awkward)["input_ids"] == original(awkward)["input_ids"]
    assert loaded.chat_template == original.chat_template
    assert loaded.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]


def test_a_tokenizer_that_changed_gets_new_keys(vocabulary):
    def key(name, size=640, ends=()):
        return vocabulary.to_keys(tokenizer, size, list(ends)).get(f"tokenizer.{name}")

    tokenizer = byte_level()
    assert "<think>" not in key("ggml.tokens")
    tokenizer.add_tokens(["<think>"])
    assert "<think>" in key("ggml.tokens")
    tokenizer.chat_template = "changed"
    assert key("chat_template") == "changed"
    tokenizer.eos_token = "<unk>"
    assert key("ggml.eos_token_id") == 2
    assert key("ggml.eot_token_id", ends=[5]) == 5 and len(key("ggml.tokens", 700, [5])) == 700
