"""The two ways in which the decoding loop gets the logits for its next tokens: from a program, or from `forward`."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from mxquant.engine import Buffer, Runner, Unfusable
from mxquant.hf.families import Family
from mxquant.hf.fusing import guards
from mxquant.hf.fusing.builder import ModelBuilder, PinnedProgram, decoder_family
from mxquant.hf.fusing.forward import check_arguments, open_state, position_inputs
from mxquant.hf.fusing.masks import padding_mask
from mxquant.hf.fusing.packed_cache import stored_tensors
from mxquant.hf.fusing.reading import Tracked

_LOOK_AHEAD = 128  # the tokens for which rotary tables and the mask are prepared at once
_MAX_UNREAD = 4  # Rejected drafts make a recurrent model read tokens again. Beyond this many, it gets no new draft.
_PROMPT_ONLY = {
    *MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL,
    *("inputs_embeds", "per_layer_inputs", "token_type_ids", "mm_token_type_ids", "logits_to_keep"),
    *("image_grid_thw", "video_grid_thw", "image_position_ids", "video_position_ids", "input_features_mask"),
    "image_sizes",
}
# The loop does not call these methods of the model, so they must be the ones that transformers shipped.
_BYPASSED_METHODS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def language_model(b: ModelBuilder, model: Tracked) -> Buffer:
    """The program from token ids to logits."""
    root = model._target
    found = ((path, module, family) for path, module in root.named_modules() if (family := decoder_family(module)))
    path, module, family = next(found, ("", None, Family()))
    classes = [f"{family.prefix}ForCausalLM", family.wrapper and f"{family.wrapper.prefix}ForConditionalGeneration"]
    if root.__class__.__name__ not in classes or not root.__class__.__module__.startswith("transformers."):
        raise Unfusable(f"the loop does not know what a {root.__class__.__name__} adds to its decoder")
    b.reader.files.add(type(module).__module__)
    b.reader.guards.record(guards.forward_type, module)
    for name in _BYPASSED_METHODS:
        b.reader.check_method(root, "the model", name)
    decoder = model
    for name in path.split("."):
        decoder = getattr(decoder, name)
    (logits,) = b.linear(b.decoder(decoder), b.layer(model.lm_head))
    config, used = decoder.config, b.reader.check_method(root, "the model", "forward")
    if "logits_scaling" in used:
        logits = b.activate(logits, "identity", after=1 / config.logits_scaling)
    if "final_logit_softcapping" in used and (cap := config.final_logit_softcapping):
        logits = b.activate(logits, "tanh", 1 / cap, cap)
    return logits


class NativeSteps:
    """One native call for each step. `generated` is the loop's list of new tokens, as [position][sequence]."""

    def __init__(
        self, loaded: PinnedProgram, model: Any, kwargs: dict[str, Any], generated: list[list[int]], draft: int
    ) -> None:
        """`kwargs` are the model's arguments after the prompt, and `draft` is the length of the longest draft."""
        check_arguments(model.config, kwargs, _PROMPT_ONLY)
        self._loaded, self._generated, self._cache = loaded, generated, kwargs["cache"]
        interface, sequences = loaded.interface, len(generated[0])
        embedding: Any = interface.embeddings["inputs_embeds"][1]
        self._state = open_state(self._cache, interface, sequences, embedding.weight.dtype)
        self._prompt_length = self._state.length - (len(generated) - 1)
        self._mask = padding_mask(kwargs.get("attention_mask"), sequences, self._prompt_length)
        positions = kwargs.get("position_ids")
        self._first_positions = (
            torch.tensor([[self._prompt_length]], device="cpu") if positions is None else positions[..., -1:] + 1
        )
        start, read = int(self._first_positions.max()), len(generated) - 1
        ahead = [first - start for first, end in interface.rope_switches if start + read < end]
        self._limit = min(ahead, default=math.inf)  # how many generated tokens the program may read
        if any(first <= start + read and end == math.inf for first, end in interface.rope_switches):
            raise Unfusable("the rotary embedding changes with the length of the text")
        self._vocabulary = embedding.weight.shape[0]
        self._placeholders = {getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
        rows = draft + _MAX_UNREAD + 1 if draft else 1
        self._runner, self._ids = Runner(loaded.program, rows * sequences), (ctypes.c_int64 * (rows * sequences))()
        self._state.step.ids = self._ids
        self._logits = self._runner.view(loaded.program.output, rows, sequences).unbind()
        self._tables: list[tuple[Buffer, Tensor, int, int]] = []  # with the address of each, and its bytes a token
        self._tables_start = self._tables_end = 0
        self._snapshot = self._state.snapshot() if draft else (0, [])
        self._committed_tensors: list[Any] = []  # the cache's tensors, or none if a step has run since `commit`

    def cache_was_edited(self) -> bool:
        """Whether other code has replaced the cache's tensors since a `commit` that followed the last step."""
        return bool(self._committed_tensors) and not _are_same(self._committed_tensors, stored_tensors(self._cache))

    def run(self, draft: Sequence[int] = (), end: int | None = None) -> Sequence[Tensor]:
        """Run the new tokens up to `end` and then a draft. Returns the logits after the last one and each draft token.

        The draft may be left out, and the next call overwrites the logits. There are none if the last token needs
        `forward_step`: it is an image's placeholder, say, or the rotary embedding switches its frequencies there.
        """
        state, read = self._state, self._state.length - self._prompt_length
        unread = self._generated[read:end]
        ids: list[Any] = [token for tokens in unread for token in tokens]
        if read + len(unread) > self._limit or not self._is_text(ids):
            return ()
        if len(unread) > _MAX_UNREAD or read + len(unread) + len(draft) > self._limit or not self._is_text(draft):
            draft = ()
        ids, count = [*ids, *draft], len(unread) + len(draft)
        if read + count > self._tables_end:
            self._prepare(read, max(count, min(_LOOK_AHEAD, self._limit - read)))
        for buffer, _, address, pitch in self._tables:
            self._runner.bind(buffer, address + (read - self._tables_start) * pitch)
        self._ids[: len(ids)] = ids
        if draft:
            self._snapshot = state.snapshot()
        self._committed_tensors = []
        state.append(self._runner, count)
        return self._logits[len(unread) - 1 : count]

    def reject(self) -> None:
        """Forget the draft tokens that were not accepted."""
        self._state.truncate(self._prompt_length + len(self._generated) - 1, self._snapshot)

    def commit(self) -> None:
        """Leave the cache with every token that has been read, which includes all generated ones but the last."""
        if self._state.length - self._prompt_length < len(self._generated) - 1:
            self.run(end=-1)
        if not self._committed_tensors:
            self._state.commit()
            self._committed_tensors = stored_tensors(self._cache)

    def _is_text(self, ids: Sequence[int]) -> bool:
        return all(0 <= token < self._vocabulary and token not in self._placeholders for token in ids)

    def _prepare(self, first: int, count: Any) -> None:
        """Compute the rotary tables and the mask for `count` generated tokens, from number `first` on."""
        sequences = len(self._generated[0])
        positions = self._first_positions + torch.arange(first, first + count, device="cpu")
        inputs = position_inputs(self._loaded.interface, positions, sequences, count)
        # Tokens come first, so that a step's rows are contiguous: it has either one token or one sequence.
        tables = {buffer: x.transpose(0, 1).float().contiguous() for buffer, x in inputs.items()}
        self._tables = [(buffer, x, x.data_ptr(), x[0].nbytes) for buffer, x in tables.items()]
        self._tables_start, self._tables_end = first, first + count
        if self._mask is not None:
            self._state.set_mask(torch.cat([self._mask, self._mask.new_ones(sequences, self._tables_end)], 1))


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def forward_step(model: Any, ids: Tensor, kwargs: dict[str, Any], new_tokens: int) -> Tensor:
    """The logits after `ids`, as transformers' loop computes them. `kwargs` gets the cache that the model returns."""
    extended = model._update_model_kwargs_for_generation({}, dict(kwargs), num_new_tokens=new_tokens)
    outputs = model(**model.prepare_inputs_for_generation(ids, next_sequence_length=1, **extended), return_dict=True)
    kwargs["cache"] = outputs.cache
    return last_logits(outputs)


def last_logits(outputs: Any) -> Tensor:
    return outputs.logits[:, -1].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
