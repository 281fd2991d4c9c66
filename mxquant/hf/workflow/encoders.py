"""Default formats and calibration text for models that are not causal language models.

Those are encoders, embedding models, classifiers, and vision, speech and encoder-decoder models. They cannot write
their own calibration text, so their default is a format that needs none.
"""

import itertools
import pydoc_data.topics
import random
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mxquant._torchao import FqnToConfig
from mxquant.accuracy import budget
from mxquant.config import Float8Config
from mxquant.hf.workflow import tokens
from mxquant.hf.workflow.text import Text
from mxquant.quantize import FilterFn, has_packable_dtypes, plan
from mxquant.quantize.defaults import CONVOLUTION, dense_by_default
from mxquant.quantize.recipes import recipe_of

# Smaller tables, such as those of token types and relative positions, save few bytes, and every token reads them.
_FEWEST_TABLE_ROWS = 1024
# Convolutions with a smaller share of the parameters stay dense. In ResNet-50 they are the first stage, which holds 1%
# of the weights and would cause over 90% of the error.
_LEAST_CONVOLUTION_SHARE = 1 / 500
# The lengths of the sequences, which each get a third of the tokens: queries, sentences and passages.
_LENGTHS = (16, 64, 256)
_BATCH_TOKENS = 512


def applies(model: Any) -> bool:
    """Whether this module chooses for the model. The model may be on the meta device, here and below."""
    return not model.can_generate() or model.config.is_encoder_decoder


def filter_fn(model: Any, format: str | None) -> FilterFn:
    """Picks the linear layers; and if the format holds them, the head and the large embeddings and convolutions."""
    dense = dense_by_default(model)
    if format in (None, "mxquant"):
        tables = budget.head_and_embedding(model)
        tables |= {module for module in model.modules() if _is_large_table(module)}
        for tied in model.all_tied_weights_keys.items():  # An encoder and a decoder may each hold the one table.
            holders = {model.get_submodule(name.rpartition(".")[0]) for name in tied}
            tables |= holders if holders & tables else set()
        fewest = _LEAST_CONVOLUTION_SHARE * model.num_parameters()
        for module, reason in list(dense.items()):
            is_large = reason == CONVOLUTION and sum(part.numel() for part in module.parameters()) >= fewest
            if is_large or module in tables:
                del dense[module]
    return lambda module, fqn: module not in dense and has_packable_dtypes(module, fqn)


def _is_large_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.num_embeddings >= _FEWEST_TABLE_ROWS


def default_recipe(model: Any, format: str | None) -> FqnToConfig:
    """MXINT8; or for compressed-tensors, which lacks that, the FP8 that all of its readers run."""
    config = Float8Config() if format == "compressed-tensors" else budget.MXINT8
    targets = plan(model, filter_fn(model, format), config, model.all_tied_weights_keys).targets
    return recipe_of({target.fqn: config for target in targets})


def check_takes_text(model: Any, name: str) -> None:
    """Raise ValueError unless token ids are all that the model needs as input."""
    if model.main_input_name != "input_ids" or model.input_modalities not in ("text", ("text",), ["text"]):
        raise ValueError(
            f"{name} is a {type(model).__name__}, which needs other inputs than text; "
            "call choose_formats, gptq_, distill_ and compare from Python, with batches of its inputs"
        )


def batches(model: Any, tokenizer: Any, text: Text | None, wanted: int, scored: bool = False) -> list[dict[str, Any]]:
    """About `wanted` tokens, in unpadded sequences of several lengths with the tokenizer's special tokens.

    Without `text` they come from `_built_in_text`, of which another part is used if they are to be `scored`.
    """
    text = text or _built_in_text(tokenizer, scored)
    before, after = _special_tokens(tokenizer)
    count = max(1, wanted // _BATCH_TOKENS)
    # These windows may start with a BOS token, which is no part of the text.
    windows = [row[0, 1:] for row in tokens.windows(text.content, tokenizer, count, _BATCH_TOKENS + 1, text.name)]
    if len(windows) < count:
        used, asked = (n * _BATCH_TOKENS for n in (len(windows), count))
        warnings.warn(f"Using {used} tokens, not {asked}: {text.name} has no more", stacklevel=2)
    # Some models, such as RoBERTa, count two positions that no token has.
    longest = min(tokenizer.model_max_length, tokens.window_length(model) - 2)
    result = []
    for window, length in zip(windows, itertools.cycle(_LENGTHS)):
        size = max(1, min(length, longest) - len(before) - len(after))
        ids = torch.tensor([before + row + after for row in window.unfold(0, size, size).tolist()])
        tokens.check_ids(ids, model, tokenizer, text.name)
        result.append({"input_ids": ids} | _decoder_inputs(model, ids))
    return result


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text, such as those of [CLS] and [SEP]."""
    plain, whole = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    start = next(i for i in range(len(whole)) if whole[i : i + len(plain)] == plain)
    return whole[:start], whole[start + len(plain) :]


def _decoder_inputs(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    """An encoder-decoder's decoder is given the same text, as if it were copying it."""
    if not model.config.is_encoder_decoder:
        return {}
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return {"decoder_input_ids": nn.functional.pad(ids[:, :-1], (1, 0), value=start), "use_cache": False}


def _built_in_text(tokenizer: Any, scored: bool) -> Text:
    """Python's manual, which every installation has, with words from the model's vocabulary for other subjects."""
    topics = [text for _, text in sorted(pydoc_data.topics.topics.items())]
    sentences = sorted({s for text in topics for s in re.findall(r"[A-Z][a-z ,]{30,}\.", " ".join(text.split()))})
    return Text(" ".join(_with_other_words(sentences[scored::2], tokenizer, int(scored))), "the built-in text")


def _with_other_words(sentences: list[str], tokenizer: Any, seed: int) -> Iterator[str]:
    """The sentences several times over, with most of their long words replaced by random ones of the vocabulary."""
    generator = random.Random(seed)
    ids = generator.choices(range(tokenizer.vocab_size), k=16384)
    words = [word for text in tokenizer.batch_decode([[i] for i in ids]) if (word := text.strip()).isalpha()] or ["a"]
    for sentence in sentences * 8:
        yield re.sub(r"\w{5,}", lambda word: generator.choice(words) if generator.random() < 0.8 else word[0], sentence)
