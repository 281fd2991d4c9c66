"""The checkpoint that a workflow starts from, as a dense or a rounded model, with its tokenizer and some text."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from mxquant._torchao import FqnToConfig
from mxquant.accuracy import budget
from mxquant.config import MXConfig
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.formats import open_checkpoint
from mxquant.hf.fusing import fuse_
from mxquant.hf.models.loading import load_empty, load_through
from mxquant.hf.models.packing import Packer
from mxquant.hf.workflow import encoders, tokens
from mxquant.hf.workflow.paged import load_paged
from mxquant.hf.workflow.text import Text
from mxquant.quantize.recipes import ConfigOrRecipe, recipe_of

# Up to this many parameters, a model writes its calibration text in eight bits, because four garble a small model's
# text. A larger one writes in four, so that it needs no more memory than the result does.
_SMALL_MODEL = 200_000_000


class SourceModel:
    """Each part is loaded when it is first needed, and all come from one revision."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: str | torch.dtype = "auto",
        device: str | torch.device | None = None,
        trust_remote_code: bool = False,
        **hub_options: Any,
    ) -> None:
        self.location = Location(name_or_folder, **hub_options)
        self.name, self.device = self.location.given_name, _usable_device(device or "cpu")
        self.dtype, self.trust_remote_code = dtype, trust_remote_code

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.location)

    def empty(self) -> Any:
        """The dense model on the meta device."""
        return load_empty(open_checkpoint(self.location), self.dtype, self.trust_remote_code)

    def rounded(self, recipe_for: Callable[[Any], FqnToConfig], config: ConfigOrRecipe) -> Any:
        """Load the model, quantizing with `recipe_for(meta_model)`. `config` is what the user asked for."""

        def packer(model: Any, *_: Any) -> Packer:
            return Packer(model, recipe_for(model), None)

        options = {"dtype": self.dtype, "trust_remote_code": self.trust_remote_code}
        return load_through(packer, self.location, config, None, **options)

    @functools.cached_property
    def dense(self) -> Any:
        """The dense model, which must take text. On the CPU, only the weights in use take memory."""
        if self.checkpoint.is_packed:
            raise ValueError(f"{self.name} is already quantized; give the dense model that it was made from")
        if encoders.applies(empty := self.empty()):
            encoders.check_takes_text(empty, self.name)
        options = {"dtype": self.dtype, "trust_remote_code": self.trust_remote_code}
        if self.device.type == "cpu":
            model = load_paged(self.location, **options)
        else:
            model = load_through(Packer, self.location, None, None, **options)
        return model.to(self.device)

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.checkpoint.load_tokenizer(self.trust_remote_code)
        if not tokenizer("The text", add_special_tokens=False)["input_ids"]:
            raise ValueError(f"text gives no tokens; does {self.name} have its tokenizer's files?")
        return tokenizer

    def batches(
        self,
        text: Text | None,
        wanted: int,
        length: int = tokens.SAMPLE_LENGTH,
        scored: bool = False,
        batch_tokens: int = tokens.WINDOW,
    ) -> list[dict[str, Any]]:
        """About `wanted` tokens from `text`, or without it in samples of `length` that the model writes."""
        dense = self.dense
        if encoders.applies(dense):
            return encoders.batches(dense, self.tokenizer, text, wanted, scored)
        if text is None:
            try:
                tokenizer = self.tokenizer
            except ValueError:  # The model can still write, from random first tokens.
                tokenizer = None
            # Text for scoring is always written in eight bits, so that it favours no four-bit model.
            precise = scored or dense.num_parameters() <= _SMALL_MODEL
            writer = self._writer(budget.MXINT8 if precise else budget.NVFP4)
            ids = tokens.sample(writer, tokenizer, wanted, int(scored), length)
        else:
            tokenizer, length = self.tokenizer, tokens.window_length(dense)
            count = max(1, wanted // length)
            ids = tokens.windows(text.content, tokenizer, count, length, text.name)
            tokens.check_ids(torch.cat(ids), dense, tokenizer, text.name)
            if len(ids) < count:
                message = f"Using {len(ids) * length} tokens, not {count * length}: {text.name} has no more"
                warnings.warn(message, stacklevel=2)
        rows = torch.cat(ids)
        return [{"input_ids": some, "use_cache": False} for some in rows.split(max(1, batch_tokens // rows.shape[1]))]

    def _writer(self, config: MXConfig) -> Any:
        """A packed and fused copy of the model, which writes text faster and in less memory than the dense one."""

        def recipe_for(model: Any) -> FqnToConfig:
            heads, targets = budget.head_and_embedding(model), budget.packable(model, model.all_tied_weights_keys)
            return recipe_of({target.fqn: budget.MXINT8 if target.module in heads else config for target in targets})

        model = self.rounded(recipe_for, config).to(self.device)
        fuse_(model)
        return model


def _usable_device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={str(name)!r} cannot be used: {str(error).splitlines()[0]}") from None
