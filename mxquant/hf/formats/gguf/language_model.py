"""The part of a model that a GGUF file holds: all of a causal language model, or the decoder of a multimodal one."""

import copy
from typing import Any, NamedTuple

import transformers

from mxquant.hf.families import Family
from mxquant.hf.formats.gguf.architectures import SUPPORTED

_DECODER = "model.language_model."  # in every wrapper


class LanguageModel(NamedTuple):
    family: Family
    config: Any  # of a causal language model that computes the same for text
    is_wrapped: bool

    @classmethod
    def of(cls, model: Any) -> "LanguageModel":
        """Raises ValueError for a model of another family or task."""
        config = model.config.get_text_config(decoder=True)
        if family := SUPPORTED.get(config.model_type):
            if type(model) is cls(family, config, False).model_class:
                return cls(family, config, False)
            wrapper = family.wrapper
            if wrapper and type(model) is getattr(transformers, f"{wrapper.prefix}ForConditionalGeneration"):
                config = copy.deepcopy(config)
                config.update({"tie_word_embeddings": model.config.tie_word_embeddings, **wrapper.overrides})
                return cls(family, config, True)
        raise unsupported(type(model).__name__)

    @property
    def model_class(self) -> Any:
        return getattr(transformers, f"{self.family.prefix}ForCausalLM")

    def own_name(self, name: str) -> str | None:
        """A tensor's name in the causal language model, or None if it is of another part, such as a vision tower."""
        if not self.is_wrapped or name.startswith("lm_head."):
            return name
        return f"model.{name.removeprefix(_DECODER)}" if name.startswith(_DECODER) else None


def check_config(config: dict[str, Any]) -> None:
    """Raise if the contents of a config.json already show that the model is of another family."""
    text = config.get("text_config")
    kind = text.get("model_type") if isinstance(text, dict) else config.get("model_type")
    if isinstance(kind, str) and kind not in SUPPORTED:
        raise unsupported(str((config.get("architectures") or [kind])[0]))


def unsupported(name: str) -> ValueError:
    families = ", ".join(family.prefix for family in SUPPORTED.values())
    return ValueError(f"GGUF is written for causal language models of {families}, not for {name}")
