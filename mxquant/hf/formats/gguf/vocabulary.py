"""A transformers tokenizer as GGUF's keys, and back.

The keys name one of the pre-tokenizers that are compiled into llama.cpp, and a wrong name gives other tokens without
any error. So the name is found by how the tokenizer splits text, and the tokenizer that the keys describe is then built
and compared with the original.
"""

import contextlib
import functools
import itertools
import json
import random
import re
import weakref
from typing import Any, NamedTuple

import jinja2
import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as _SPLITS
from transformers.tokenization_utils_base import generate_merges

from mxquant._messages import listing
from mxquant.checkpoint.records import any_error_in
from mxquant.hf.formats.gguf import end_tokens
from mxquant.hf.formats.gguf.container import Metadata, updated

PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# Two ways in which transformers' tokenizers differ from llama.cpp's. It has keys for them, but ignores those for BPE
# and SentencePiece vocabularies. mxquant applies them when it reads a file.
_NFC, _PREPEND_SCHEME = "normalizer.nfc", "metaspace.prepend_scheme"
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
    "qwen35": PreTokenizer((_SPLITS["qwen35"],)),
    "tekken": PreTokenizer((_SPLITS["tekken"],), True),
    "gpt-4o": PreTokenizer((_SPLITS["gpt-4o"],), aliases=("llama4",)),
}
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# llama.cpp hides control tokens from its parsers of thoughts and tool calls, which need these of Gemma 4.
_PARSED = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
# If a file's name says Phi-3, llama.cpp drops the whitespace after every added token but these.
_NAME, _PHI3, _PHI3_UNSTRIPPED = "general.name", "phi-?3", {"<unk>", "<s>", "<|endoftext|>"}
_CHAT = [{"role": role, "content": "Hello there."} for role in ("user", "assistant", "user")]
# Finding a tokenizer's keys takes seconds, and a budget checks many recipes. This holds the last inputs and result.
_LAST_KEYS: weakref.WeakKeyDictionary[Any, tuple[object, object, Metadata]] = weakref.WeakKeyDictionary()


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
    return prose + "".join(random.Random(0).choices(pieces, k=4000))


@functools.cache
def _probe_pieces(name: str) -> list[Any]:
    return PRE_TOKENIZERS[name].build().pre_tokenize_str(_probe())


def to_keys(tokenizer: Any, size: int, end_ids: list[int], source: Metadata | None = None) -> Metadata:
    """The keys for a model with `size` embeddings that stops at `end_ids`. Raises ValueError if llama.cpp differs.

    A tokenizer that was read from the file with the metadata `source` keeps that file's keys.
    """
    if tokenizer is None:
        raise ValueError("the file includes the model's tokenizer, so pass it as tokenizer=")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"it needs a tokenizer of the tokenizers library, and {type(tokenizer).__name__} is not one")
    state = repr((tokenizer.chat_template, tokenizer.special_tokens_map, size, end_ids))
    inputs = hash(tokenizer.backend_tokenizer.to_str()), state
    last_inputs, last_source, keys = _LAST_KEYS.get(tokenizer, (None, None, {}))
    if last_inputs != inputs or last_source is not source:
        keys = _find_keys(tokenizer, size, end_ids, source)
        _LAST_KEYS[tokenizer] = inputs, source, keys
    return dict(keys)


def _find_keys(tokenizer: Any, size: int, end_ids: list[int], source: Metadata | None) -> Metadata:
    original, templates = _bare(tokenizer), _template_keys(tokenizer.chat_template)
    special = _special_keys(tokenizer, end_ids, size)
    if source and (stored := _stored_tokenizer(source, size)) and _bare(stored).to_str() == original.to_str():
        metadata = {key: value for key, value in source.items() if key.startswith(("tokenizer.", _NAME))}
        metadata = updated(metadata, _special_keys(stored, end_tokens.of_file(source), size), special)
        return updated(metadata, _template_keys(stored.chat_template), templates)

    model = json.loads(original.to_str())["model"]
    if model["type"] != "BPE" or not model["merges"]:
        kind = "BPE without merges" if model["type"] == "BPE" else model["type"]
        raise ValueError(f"llama.cpp needs byte-level or SentencePiece BPE, and this tokenizer is {kind}")
    tokens, types = _tokens(original, size, model["byte_fallback"])
    keys = {"tokens": tokens, "token_type": types}
    keys |= _sentencepiece_keys(original, model, tokens) if model["byte_fallback"] else _bpe_keys(original, model)
    if original.normalizer and original.normalizer.normalize_str("e\u0301").endswith("é"):
        keys[_NFC] = True
    metadata = {PREFIX + key: value for key, value in keys.items()} | special
    if _strips_as_phi3(original):
        metadata[_NAME] = "Phi-3"
    _check_tokens(tokenizer, metadata)
    return metadata | templates


def _strips_as_phi3(original: Tokenizer) -> bool:
    added = {token.content: token.rstrip for token in original.get_added_tokens_decoder().values()}
    is_complete = added.keys() >= {"</s>", *_PHI3_UNSTRIPPED}  # llama.cpp fails without them.
    return is_complete and all(strips != (text in _PHI3_UNSTRIPPED) for text, strips in added.items())


def fitting_name(wanted: str | None, required: str | None) -> str | None:
    """`wanted` as the file's name, unless llama.cpp would then tokenize otherwise than with `to_keys`' `required`."""

    def effects(name: str | None) -> list[bool]:
        return [bool(re.search(pattern, str(name).lower())) for pattern in (_PHI3, "modern-bert")]

    return wanted if effects(wanted) == effects(required) else required or "model"


def _bare(tokenizer: Any) -> Tokenizer:
    """A copy of the backend, without the truncation and padding that the last call may have left in it."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


def _stored_tokenizer(metadata: Metadata, size: int) -> Any:
    """The file's tokenizer, or None if mxquant cannot read it or the model's embedding has been resized."""
    with contextlib.suppress(ValueError), any_error_in("tokenizer"):
        return from_keys(metadata) if len(metadata[f"{PREFIX}tokens"]) == size else None


def _check_tokens(tokenizer: Any, metadata: Metadata) -> None:
    """Raise unless the keys give the tokenizer's ids in plain text, around each added token and in a chat prompt."""
    original, rebuilt = _bare(tokenizer), _backend(metadata)
    known = rebuilt.get_added_tokens_decoder()
    added = {index: token for index, token in original.get_added_tokens_decoder().items() if index in known}
    # No key makes a control token swallow the whitespace beside it, so a prompt must have none there.
    unspaced = {t.content for index, t in added.items() if t.lstrip or t.rstrip != known[index].rstrip}
    samples = (token.content for token in added.values())
    texts = {
        "in plain text": _probe(),
        "in text with spaces at its ends": " a b ",
        "around special tokens": "".join(f"a{t}b" if t in unspaced else f"a{t}b {t} c{t}{t}\n" for t in samples),
    }
    results = {place: (original.encode(text), rebuilt.encode(text)) for place, text in texts.items()}
    if prompt := _chat_prompt(tokenizer):
        # llama.cpp's tools add the BOS and EOS tokens to a chat prompt too, after they remove the template's own.
        text = prompt.removeprefix(tokenizer.bos_token or "") if metadata[f"{PREFIX}add_bos_token"] else prompt
        text = text.removesuffix(tokenizer.eos_token or "") if metadata[f"{PREFIX}add_eos_token"] else text
        if PREFIX + _PREPEND_SCHEME in metadata:
            rebuilt.normalizer, rebuilt.pre_tokenizer = _always_prepend(), None
        results["in a chat prompt"] = original.encode(prompt, add_special_tokens=False), rebuilt.encode(text)
    for place, (wanted, found) in results.items():
        if wanted.ids != found.ids:
            at = next(i for i, (a, b) in enumerate(itertools.zip_longest(wanted.ids, found.ids)) if a != b)
            raise ValueError(
                f"llama.cpp cannot tokenize as this tokenizer does: {place}, it would give {found.tokens[at:][:3]} "
                f"where this gives {wanted.tokens[at:][:3]}{_advice(tokenizer, metadata, found.tokens[at:])}"
            )


def _advice(tokenizer: Any, metadata: Metadata, found: list[str]) -> str:
    """What the user can do about the two usual differences, given llama.cpp's tokens from the first that differs."""
    if found[:1] in ([tokenizer.bos_token], [tokenizer.eos_token]):
        return ". It adds that token to every prompt; put it in the chat template, or stop the tokenizer from adding it"
    if found and found[0].startswith(_SPACE) and metadata.get(f"{PREFIX}add_space_prefix"):
        return (
            ". It adds a space both before the text and after each special token, or in neither place, so you have to "
            "choose: prefix_space='never' for a chat model, whose prompts start with BOS, or prefix_space='always' "
            "for a base model, which reads plain text"
        )
    return ""


def _chat_prompt(tokenizer: Any) -> str | None:
    """None if the tokenizer has no default template, or one that rejects a plain conversation."""
    try:
        return tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
    except (ValueError, TypeError, jinja2.TemplateError):
        return None


def _tokens(original: Tokenizer, size: int, byte_fallback: bool) -> tuple[list[str], list[int]]:
    """Every embedding needs a token, so those that the tokenizer lacks get placeholders."""
    known, added = {index: token for token, index in original.get_vocab().items()}, original.get_added_tokens_decoder()
    control = {index for index, token in added.items() if token.special}
    # Gemma 3's text models have no embedding for the image token of their tokenizer.
    if beyond := [repr(known[index]) for index in sorted(known.keys() - control) if index >= size]:
        raise ValueError(f"the model has {size} embeddings, and none for the tokenizer's {listing(beyond)}")
    strips = _strips_as_phi3(original)
    words = [token for token in added.values() if token.single_word or not token.special]
    if stripping := [repr(t.content) for t in words if t.lstrip or t.single_word or (t.rstrip and not strips)]:
        raise ValueError(
            f"llama.cpp has no lstrip, rstrip or single_word, which the tokenizer sets for {listing(stripping)}"
        )

    def kind(index: int) -> TokenType:
        if index not in known:
            return TokenType.UNUSED
        if byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", known[index]):
            return TokenType.BYTE
        if index in added:
            return TokenType.CONTROL if index in control and known[index] not in _PARSED else TokenType.USER_DEFINED
        return TokenType.NORMAL

    return [known.get(index, f"[PAD{index}]") for index in range(size)], [int(kind(index)) for index in range(size)]


def _special_keys(tokenizer: Any, end_ids: list[int], size: int) -> Metadata:
    ids = {role: getattr(tokenizer, f"{name}_id") for role, name in _ROLES.items()}
    if beyond := [_ROLES[role] for role, index in ids.items() if index is not None and index >= size]:
        raise ValueError(f"the model has {size} embeddings, and none for the tokenizer's {listing(beyond)}")
    ends = [index for index in dict.fromkeys([ids["eos"], *end_ids]) if index is not None and 0 <= index < size]
    if not ends:
        raise ValueError("llama.cpp needs a token that ends the text; set the tokenizer's eos_token")
    ids |= end_tokens.roles_for(ends, tokenizer.get_vocab())
    # The post-processor decides what is added around a text, whatever `add_bos_token` says.
    sample = _bare(tokenizer).encode("a")
    adds_bos, adds_eos = sample.special_tokens_mask[:1] == [1], sample.special_tokens_mask[-1:] == [1]
    if adds_bos or ids["bos"] is None:  # Without one, llama.cpp would take token 11.
        ids["bos"] = sample.ids[0] if adds_bos else ends[0]
    keys = {f"{role}_token_id": index for role, index in ids.items() if index is not None}
    keys |= {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
    return {PREFIX + key: value for key, value in keys.items()}


def _bpe_keys(original: Tokenizer, model: dict[str, Any]) -> Metadata:
    pieces = original.pre_tokenizer and original.pre_tokenizer.pre_tokenize_str(_probe())
    names = [name for name in PRE_TOKENIZERS if _probe_pieces(name) == pieces]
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
    plain, spaced = (original.encode(text, add_special_tokens=False).tokens for text in ("a", " a"))
    keys = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": plain[0].startswith(_SPACE)}
    return keys | {_PREPEND_SCHEME: "always"} if plain == spaced else keys


def _always_prepend() -> Any:
    """llama.cpp puts a space before the text and after each special token, even if a space follows."""
    return normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])


def _template_keys(template: str | dict[str, str] | None) -> Metadata:
    named = dict(template) if isinstance(template, dict) else {"default": template}
    keys: Metadata = {_TEMPLATE: default} if (default := named.pop("default", None)) else {}
    if named:
        keys |= {f"{_TEMPLATE}s": list(named), **{f"{_TEMPLATE}.{name}": text for name, text in named.items()}}
    return keys


def _backend(metadata: Metadata) -> Tokenizer:
    """The tokenizer that the keys describe."""
    keys = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if (kind := keys.get("model", "none")) not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer is {kind!r:.60}, and mxquant reads gpt2, llama and gemma4")
    tokens = [token.encode(errors="surrogateescape").decode(errors="replace") for token in keys["tokens"]]
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind == "gemma4":  # SentencePiece with a list of merges in place of scores
        keys |= {"add_space_prefix": False, "add_bos_token": True}
    if kind == "llama":
        merges = generate_merges(vocab, dict(zip(tokens, keys["scores"], strict=True)))
    else:
        merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    if kind != "gpt2":
        backend, prefixes = Tokenizer(models.BPE(vocab, merges, byte_fallback=True)), keys.get("add_space_prefix", True)
        if scheme := keys.get(_PREPEND_SCHEME) if prefixes else "never":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        else:
            backend.normalizer = _always_prepend()
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixes))])
        usually_adds_bos = True
    else:
        pre = next((row for name, row in PRE_TOKENIZERS.items() if keys.get("pre") in (name, *row.aliases)), None)
        if pre is None:
            raise ValueError(
                f"its pre-tokenizer is {keys.get('pre')!r:.60}, and mxquant has {', '.join(PRE_TOKENIZERS)}"
            )
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre.ignore_merges))
        backend.pre_tokenizer, backend.decoder = pre.build(), decoders.ByteLevel()
        usually_adds_bos = pre.ignore_merges
    if keys.get(_NFC):
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [backend.normalizer])])
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}  # whether it is special
    types = zip(tokens, keys.get("token_type", ()), strict=False)
    kept = _PHI3_UNSTRIPPED if re.search(_PHI3, str(metadata.get(_NAME)).lower()) else vocab
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=added[t], rstrip=token not in kept)
            for token, t in types
            if t in added
        ]
    )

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
    template = metadata.get(_TEMPLATE)
    if named := {name: metadata[f"{_TEMPLATE}.{name}"] for name in metadata.get(f"{_TEMPLATE}s", ())}:
        template = named | {"default": template} if template else named
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def token_ids(metadata: Metadata) -> dict[str, Any]:
    """What config.json would say of a file's special tokens."""
    return {"bos_token_id": metadata.get(f"{PREFIX}bos_token_id"), "eos_token_id": end_tokens.of_file(metadata) or None}
