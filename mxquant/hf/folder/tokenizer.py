"""Moving into tokenizer_config.json what would otherwise override a tokenizer that is saved in the folder later.

transformers reads special_tokens_map.json, added_tokens.json and chat templates on top of any tokenizer, but saving a
tokenizer does not replace them. The files are edited as JSON, so that no tokenizer has to be loaded or converted.
"""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from mxquant.checkpoint.records import any_error_in, parse_json

CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"


def merged_config(files: Mapping[str, Path]) -> dict[str, Any]:
    """The tokenizer_config.json that makes the special tokens, added tokens and templates among `files` needless."""

    def read(name: str) -> dict[str, Any]:
        return parse_json(files[name].read_bytes()) if name in files else {}

    with any_error_in("the tokenizer's files"):
        config = read(CONFIG)
        if "added_tokens_decoder" not in config:  # If it is there, transformers ignores the two older files.
            special = read(SPECIAL_TOKENS)
            config |= {key: _typed(value) for key, value in special.items()}
            if added := read(ADDED_TOKENS):
                config["added_tokens_decoder"] = _decoder(added, config, read("tokenizer.json"))
        templates = {
            "default" if name == "chat_template.jinja" else PurePosixPath(name).stem: file.read_text(encoding="utf-8")
            for name, file in files.items()
            if name.endswith(".jinja")
        }
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config


def _typed(value: Any) -> Any:
    """A token with options needs a type in tokenizer_config.json."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    is_token = isinstance(value, dict) and "content" in value
    return {**value, "special": True, "__type": "AddedToken"} if is_token else value


def _decoder(added: dict[str, int], config: dict[str, Any], tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Each added token by its id. The entries of tokenizer.json have all their options, and so take precedence."""
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    tokens += [*(config.get("additional_special_tokens") or ()), *(config.get("extra_special_tokens") or ())]
    special = {token["content"] if isinstance(token, dict) else token for token in tokens}
    result = {
        str(index): {"content": text, "special": text in special, "normalized": text not in special}
        for text, index in added.items()
    }
    return result | {str(token.pop("id")): token for token in tokenizer.get("added_tokens", ())}
