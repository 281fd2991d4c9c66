"""A transformers tokenizer as GGUF's keys, and back.

The keys name one of the pre-tokenizers that are compiled into llama.cpp, and a wrong name gives other tokens without
any error. So the name is found by how the tokenizer splits text, and the tokenizer that the keys describe is then built
and compared with the original.
"""

import functools
import json
import random
import re
import unicodedata
from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as _SPLITS
from transformers.tokenization_utils_base import generate_merges

from mxquant._messages import listing
from mxquant.hf.formats.gguf.container import Metadata

PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"  # SentencePiece's
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignore_merges: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    aliases: tuple[str, ...] = ()  # in files of other tools

    def build(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,), aliases=("phi-2", "mpt", "olmo", "granite-docling")),
    "smollm": PreTokenizer((r"\p{N}", _GPT2), aliases=("refact", "starcoder")),
    "llama-bpe": PreTokenizer((_SPLITS["llama-bpe"],), True, ("llama3", "llama-v3", "falcon3")),
    "dbrx": PreTokenizer((_SPLITS["dbrx"],), aliases=("smaug-bpe",)),
    "qwen2": PreTokenizer((_SPLITS["qwen2"],), aliases=("deepseek-r1-qwen",)),
    "tekken": PreTokenizer((_SPLITS["tekken"],), True),
    "gpt-4o": PreTokenizer((_SPLITS["gpt-4o"],), aliases=("llama4",)),
}
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_END_ROLES = ("eos", "eot", "eom")  # Generation stops at each of these.


@functools.cache
def _probe() -> str:
    """Prose, and then a random mix of the character classes that pre-tokenizers and normalizers distinguish."""
    prose = (
        "The quick brown fox didn't pay $1234567.89 in 2024;\n\n    def getHTTPResponse(x): return x/2  # I'LL go\r\n"
    )
    pieces = [
        *("the", "Of", "AND", "x", "camelCase", "'s", "'T", "'re", "'ll", "'D", "0", "12", "345", "6789012"),
        *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "\u200d"),
        *".,!?/\\-_()[]<>=+*#$%&@^`|~\"':;",
        *"éÉßñ\u0301яЯλΩ中文あカ한مहिก²½٣Ⅷ\uff21\ufb01。—“€🦙",
    ]
    # llama.cpp does not normalize, and nearly all text is NFC already, so that difference is accepted.
    return unicodedata.normalize("NFC", prose + "".join(random.Random(0).choices(pieces, k=4000)))


def to_keys(tokenizer: Any, size: int, end_ids: list[int]) -> Metadata:
    """The keys for a model with `size` embeddings that stops at `end_ids`. Raises ValueError if llama.cpp differs."""
    if tokenizer is None:
        raise ValueError("the file includes the model's tokenizer, so pass it as tokenizer=")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"it needs a tokenizer of the tokenizers library, and {type(tokenizer).__name__} is not one")
    text = tokenizer.backend_tokenizer.to_str()
    original, model = Tokenizer.from_str(text), json.loads(text)["model"]
    original.no_truncation()
    original.no_padding()
    if model["type"] != "BPE" or not model["merges"]:
        kind = "BPE without merges" if model["type"] == "BPE" else model["type"]
        raise ValueError(f"llama.cpp needs byte-level or SentencePiece BPE, and this tokenizer is {kind}")

    tokens, types = _tokens(original, size, model["byte_fallback"])
    keys = {"tokens": tokens, "token_type": types, **_special_keys(tokenizer, original, end_ids, size)}
    keys |= _sentencepiece_keys(original, model, tokens) if model["byte_fallback"] else _bpe_keys(original, model)
    metadata = {PREFIX + key: value for key, value in keys.items()}
    ours, theirs = original.encode(_probe()), _backend(metadata).encode(_probe())
    if ours.ids != theirs.ids:
        at = next((i for i, pair in enumerate(zip(ours.ids, theirs.ids, strict=False)) if pair[0] != pair[1]), -1)
        raise ValueError(
            f"llama.cpp cannot tokenize as this tokenizer does: it would give {theirs.tokens[at:][:3]} "
            f"where this gives {ours.tokens[at:][:3]}"
        )
    return metadata | _template_keys(tokenizer.chat_template)


def _tokens(original: Tokenizer, size: int, byte_fallback: bool) -> tuple[list[str], list[int]]:
    """Every embedding needs a token, so those that the tokenizer lacks get placeholders."""
    known = {index: token for token, index in original.get_vocab().items()}
    if max(known) >= size:
        beyond = listing(repr(known[index]) for index in sorted(known) if index >= size)
        raise ValueError(f"the model has {size} embeddings, and none for the tokenizer's {beyond}")
    added = original.get_added_tokens_decoder()
    if stripping := [repr(t.content) for t in added.values() if t.lstrip or t.rstrip or t.single_word]:
        raise ValueError(
            f"llama.cpp has no lstrip, rstrip or single_word, which the tokenizer sets for {listing(stripping)}"
        )

    def kind(index: int) -> TokenType:
        if index not in known:
            return TokenType.UNUSED
        if byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", known[index]):
            return TokenType.BYTE
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        return TokenType.NORMAL

    return [known.get(index, f"[PAD{index}]") for index in range(size)], [int(kind(index)) for index in range(size)]


def _special_keys(tokenizer: Any, original: Tokenizer, end_ids: list[int], size: int) -> Metadata:
    ids = {role: getattr(tokenizer, f"{name}_id") for role, name in _ROLES.items()}
    ends = [index for index in dict.fromkeys([ids["eos"], *end_ids]) if index is not None and 0 <= index < size]
    if not ends:
        raise ValueError("llama.cpp needs a token that ends the text; set the tokenizer's eos_token")
    ids |= dict(zip(_END_ROLES, ends, strict=False))
    # The post-processor decides what is added around a text, whatever `add_bos_token` says.
    sample = original.encode("a")
    adds_bos, adds_eos = sample.special_tokens_mask[:1] == [1], sample.special_tokens_mask[-1:] == [1]
    if adds_bos or ids["bos"] is None:  # Without one, llama.cpp would take token 11.
        ids["bos"] = sample.ids[0] if adds_bos else ends[0]
    keys = {f"{role}_token_id": index for role, index in ids.items() if index is not None}
    return keys | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}


def _bpe_keys(original: Tokenizer, model: dict[str, Any]) -> Metadata:
    pieces = original.pre_tokenizer and original.pre_tokenizer.pre_tokenize_str(_probe())
    names = [name for name, row in PRE_TOKENIZERS.items() if row.build().pre_tokenize_str(_probe()) == pieces]
    if not names:
        raise ValueError(
            f"the tokenizer splits text like none of these pre-tokenizers of llama.cpp: {', '.join(PRE_TOKENIZERS)}"
        )
    name = max(names, key=lambda name: PRE_TOKENIZERS[name].ignore_merges == model["ignore_merges"])
    # With clean_spaces, decoding would drop the spaces before punctuation.
    return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"])), "clean_spaces": False}


def _sentencepiece_keys(original: Tokenizer, model: dict[str, Any], tokens: list[str]) -> Metadata:
    """llama.cpp merges the adjacent pair whose token has the highest score, so earlier merges get higher scores."""
    if missing := sorted({f"<0x{byte:02X}>" for byte in range(256)} - set(tokens)):
        raise ValueError(f"llama.cpp needs a token for every byte, and the tokenizer lacks {listing(missing)}")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    prefixes = original.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixes}


def _template_keys(template: str | dict[str, str] | None) -> Metadata:
    named = dict(template) if isinstance(template, dict) else {"default": template}
    keys: Metadata = {_TEMPLATE: default} if (default := named.pop("default", None)) else {}
    if named:
        keys |= {f"{_TEMPLATE}s": list(named), **{f"{_TEMPLATE}.{name}": text for name, text in named.items()}}
    return keys


def _backend(metadata: Metadata) -> Tokenizer:
    """The tokenizer that the keys describe."""
    keys = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if (kind := keys.get("model", "none")) not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is {kind!r:.60}, and mxquant reads gpt2 and llama")
    tokens = [token.encode(errors="surrogateescape").decode(errors="replace") for token in keys["tokens"]]
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind == "llama":
        merges = generate_merges(vocab, dict(zip(tokens, keys["scores"], strict=True)))
        backend, prefixes = Tokenizer(models.BPE(vocab, merges, byte_fallback=True)), keys.get("add_space_prefix", True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if prefixes else "never", split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixes))])
        usually_adds_bos = True
    else:
        pre = next((row for name, row in PRE_TOKENIZERS.items() if keys.get("pre") in (name, *row.aliases)), None)
        if pre is None:
            raise ValueError(
                f"its pre-tokenizer is {keys.get('pre')!r:.60}, and mxquant has {', '.join(PRE_TOKENIZERS)}"
            )
        merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre.ignore_merges))
        backend.pre_tokenizer, backend.decoder = pre.build(), decoders.ByteLevel()
        usually_adds_bos = pre.ignore_merges
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}  # whether it is special
    types = zip(tokens, keys.get("token_type", ()), strict=False)
    backend.add_tokens([AddedToken(token, normalized=False, special=added[t]) for token, t in types if t in added])

    # Older files leave add_bos_token to llama.cpp, which sets it for SentencePiece, Llama 3 and Tekken.
    adds_bos = keys.get("add_bos_token", usually_adds_bos)
    before, after = ["bos"] if adds_bos else [], ["eos"] if keys.get("add_eos_token") else []
    ids = {role: keys[f"{role}_token_id"] for role in before + after}
    specials = [{"id": role, "ids": [index], "tokens": [tokens[index]]} for role, index in ids.items()]
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=specials)
    return backend


def from_keys(metadata: Metadata) -> Any:
    """The transformers tokenizer of a file, with its chat template."""
    backend, ids = _backend(metadata), {name: metadata.get(f"{PREFIX}{role}_token_id") for role, name in _ROLES.items()}
    special = {name: backend.id_to_token(index) for name, index in ids.items() if index is not None}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=metadata.get(_TEMPLATE), **special
    )


def token_ids(metadata: Metadata) -> dict[str, Any]:
    """What config.json would say of a file's special tokens."""
    ends = [metadata[key] for role in _END_ROLES if (key := f"{PREFIX}{role}_token_id") in metadata]
    return {"bos_token_id": metadata.get(f"{PREFIX}bos_token_id"), "eos_token_id": ends or None}
