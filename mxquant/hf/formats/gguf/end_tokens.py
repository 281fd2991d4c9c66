"""The tokens at which llama.cpp stops generating: those that keys name, and those that it knows by their text."""

from collections.abc import Mapping

from mxquant._messages import listing
from mxquant.hf.formats.gguf.container import Metadata

# A key can name one token for each role. Where it is absent, llama.cpp looks for these texts.
_ROLES = {
    **dict.fromkeys(("eos", "eot", "eom"), ()),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_ALWAYS = (
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
)
# A token does not end the text in a vocabulary that also has all of the others. In gpt-oss, <|end|> ends a message.
_EXCEPTIONS = (
    ("<|end|>", {"<|return|>", "<|call|>"}),
    ("<|end|>", {"<|return|>", "<|calls|>"}),
    ("<|end|>", {"<|flush|>", "<|call|>"}),
    ("<|end|>", {"<|flush|>", "<|calls|>"}),
    ("</s>", {"<|tool_response>"}),
)


def _stops(roles: Mapping[str, int], vocab: Mapping[str, int]) -> list[int]:
    texts = [*_ALWAYS, *(text for role, usual in _ROLES.items() if role not in roles for text in usual)]
    spared = {vocab.get(text) for text, others in _EXCEPTIONS if others <= vocab.keys()}
    ends = dict.fromkeys([*roles.values(), *sorted(vocab[text] for text in texts if text in vocab)])
    return [index for index in ends if index not in spared]


def of_file(metadata: Metadata) -> list[int]:
    """The ids at which llama.cpp stops with this file."""
    roles = {role: metadata[key] for role in _ROLES if (key := f"tokenizer.ggml.{role}_token_id") in metadata}
    return _stops(roles, {text: index for index, text in enumerate(metadata.get("tokenizer.ggml.tokens", ()))})


def roles_for(ends: list[int], vocab: Mapping[str, int]) -> dict[str, int]:
    """The roles that make llama.cpp stop at each of `ends`, of which the first is the EOS token."""
    by_text = set(_stops({}, vocab))
    named = [ends[0], *sorted(ends[1:], key=by_text.__contains__)]
    named[3:] = [index for index in named[3:] if index not in by_text]  # The later roles also serve code completion.
    roles = dict(zip(_ROLES, named, strict=False))
    if missed := [str(index) for index in ends if index not in _stops(roles, vocab)]:
        raise ValueError(
            f"llama.cpp takes {len(_ROLES)} end tokens, and would not stop at {listing(missed)}; "
            "remove some from the generation config's eos_token_id"
        )
    return roles
