"""A whole language model in one GGUF file, as llama.cpp runs it.

`container` is the file itself, and `blocks` the bytes of a tensor in it. `architectures` has llama.cpp's names for
tensors. `settings` has its keys for a config, with the help of `features` and `rope`. `sampling` has those for
generation, and `vocabulary` and `end_tokens` those for a tokenizer. `writing` and `reading` put these together. They
are imported on first use, so that other formats work without the gguf package.
"""

import copy
import os
from typing import Any

from torch import Tensor

from mxquant.formats import check_choice
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.formats.types import Export

SUFFIX = ".gguf"
MAGIC = b"GGUF"
PREFIX_SPACES = ("always", "never")


def recognises(location: Location) -> bool:
    """Whether the path has a GGUF file's name or its first bytes. Caches of models often name files by their hash."""
    if location.name.lower().endswith(SUFFIX):
        return not os.path.isdir(location.name)
    if not os.path.isfile(location.name):
        return False
    with open(location.name, "rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def read(location: Location, variant: str | None) -> Checkpoint:
    """Open the file, which holds the config and the tokenizer too."""
    from mxquant.hf.formats.gguf import reading

    return reading.checkpoint(location)


def check_source(location: Location) -> None:
    """Raise ValueError if config.json names a family that GGUF is not written for. No weight is downloaded."""
    from mxquant.hf.formats.gguf import language_model

    if not location.is_file:
        language_model.check_config(location.declaration.config)


def write(model: Any, state: dict[str, Tensor], tokenizer: Any) -> Export:
    """The model and its tokenizer as a GGUF file. Raises ValueError if llama.cpp would compute anything else.

    A model on the meta device gets every check that needs no values, and an export that has the file's size.
    """
    from mxquant.hf.formats.gguf import writing

    return writing.export(model, state, tokenizer)


def with_prefix_space(tokenizer: Any, prefix_space: str) -> Any:
    """A copy of a SentencePiece tokenizer that adds a space as llama.cpp can: "always" or "never"."""
    check_choice("prefix_space", prefix_space, PREFIX_SPACES)
    splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    if not hasattr(splitter, "prepend_scheme"):
        raise ValueError(f"prefix_space={prefix_space!r} does not apply to this tokenizer; leave it out")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.pre_tokenizer.prepend_scheme = prefix_space
    return tokenizer


def stored_bytes(weight: Tensor, name: str | None = None, model: Any = None) -> int:
    """The size of a packed or dense weight in the file. Raises ValueError if GGUF cannot hold it. It may be meta.

    With its parameter's name and the model, this also follows the rules for that parameter: a router is float32, some
    families store a tied head twice, some weights cannot be NVFP4, and a vision tower takes no space. It then
    includes the entries in the header.
    """
    from mxquant.hf.formats.gguf import writing

    return writing.stored_bytes(weight, name, model)
