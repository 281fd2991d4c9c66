"""transformers' logits processors and stopping criteria, as the decoding loop applies them to each token.

The commonest ones are reproduced without tensor operations, which are slow after a step has emptied the CPU's caches.
Every other one is called as transformers calls it: once for each token, in order.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import generation
from transformers.generation.utils import GenerateDecoderOnlyOutput

from mxquant.engine.sampling import Sampling, TokenChooser

# In the order in which both transformers and the kernels apply them, with the setting of each.
_WARPERS = {
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}
_MIN_LENGTHS = (generation.MinLengthLogitsProcessor, generation.MinNewTokensLengthLogitsProcessor)


class GeneratedText:
    """The text so far. `extend` chooses the next token of each sequence, streams it, and notes which have ended."""

    def __init__(self, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.generated: list[list[int]] = []  # as [position][sequence]
        self.done = False
        self._ids, self._prompt_length, self._streamer = ids, ids.shape[1], streamer
        self._returns_dict = config.return_dict_in_generate
        self._unfinished = [True] * len(ids)
        self._scores: Any = () if self._returns_dict and config.output_scores else None
        self._logits: Any = () if self._returns_dict and config.output_logits else None
        self.runs_user_code = any(map(_is_user_code, [*processors, *criteria, streamer]))

        self._processors, self._min_lengths, settings = list(processors), [], {}
        if self._scores is None:
            settings = _pop_warpers(self._processors) if config.do_sample else {}
            while self._processors and type(self._processors[-1]) in _MIN_LENGTHS:
                self._min_lengths.append(_min_length(self._processors.pop()))
        self._penalty = None
        if self._scores is None and self._logits is None and _RepetitionPenalty.replaces(self._processors, ids):
            self._penalty = _RepetitionPenalty(self._processors.pop(), ids)
        self._choose = TokenChooser(len(ids), Sampling(**settings) if config.do_sample else None)

        lengths = [each for each in criteria if type(each) is generation.MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is generation.EosTokenCriteria]
        self._max_length = min((each.max_length for each in lengths), default=math.inf)
        self._end_tokens = {token for each in ends for token in each.eos_token_id.flatten().tolist()}
        # A MaxLengthCriteria also warns when the text outgrows the model's context.
        reproduced = [each for each in lengths if each.max_length <= (each.max_position_embeddings or math.inf)]
        self._criteria = generation.StoppingCriteriaList(each for each in criteria if each not in reproduced + ends)
        pads = any(hasattr(each, "eos_token_id") for each in criteria) and config._pad_token_tensor is not None
        self._pad_token = int(config._pad_token_tensor) if pads else None

    @property
    def remaining(self) -> float:
        """How many more tokens there can be."""
        return self._max_length - self._prompt_length - len(self.generated)

    def ids(self) -> Tensor:
        if new := self.generated[self._ids.shape[1] - self._prompt_length :]:
            self._ids = torch.cat([self._ids, torch.from_numpy(np.array(new).T)], 1)
        return self._ids

    def extend(self, logits: Tensor) -> list[int]:
        """Returns the new tokens. `logits` may be overwritten."""
        if self._penalty:
            self._penalty.apply_(logits, self.generated[-1] if self.generated else ())
        elif self._processors or self._scores is not None or self._logits is not None:
            logits = raw = logits.clone()  # The caller reuses its memory, and a processor may keep what it gets.
            for processor in self._processors:  # A LogitsProcessorList would inspect its signature on every call.
                logits = processor(self.ids(), logits)
            if self._scores is not None:
                self._scores += (logits,)
            if self._logits is not None:
                self._logits += (raw,)
        length = self._prompt_length + len(self.generated)
        tokens = self._choose(logits, [token for least, ends in self._min_lengths if length < least for token in ends])
        if self._pad_token is not None:
            tokens = [token if live else self._pad_token for token, live in zip(tokens, self._unfinished, strict=True)]
        self.generated.append(tokens)

        stops = [token in self._end_tokens for token in tokens]
        if self._criteria:
            stops = list(map(max, stops, self._criteria(self.ids(), self._scores).tolist()))
        self._unfinished = [live and not stop for live, stop in zip(self._unfinished, stops, strict=True)]
        self.done = self.remaining <= 0 or not any(self._unfinished)
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(np.array(tokens)))
        return tokens

    def finish(self, cache: Any) -> Any:
        """What `generate` returns."""
        if self._streamer is not None:
            self._streamer.end()
        if not self._returns_dict:
            return self.ids()
        return GenerateDecoderOnlyOutput(sequences=self.ids(), scores=self._scores, logits=self._logits, cache=cache)


class _RepetitionPenalty:
    """A RepetitionPenaltyLogitsProcessor that touches only the logits of the tokens so far, in place."""

    @staticmethod
    def replaces(processors: list[Any], prompt: Tensor) -> bool:
        """Whether that processor is the only one, and ignores no generated token."""
        if list(map(type, processors)) != [generation.RepetitionPenaltyLogitsProcessor]:
            return False
        return max(_ignored_lengths(processors[0], len(prompt))) <= prompt.shape[1]

    def __init__(self, processor: Any, prompt: Tensor) -> None:
        self._penalty = processor.penalty
        rows = zip(prompt.tolist(), _ignored_lengths(processor, len(prompt)), strict=True)
        self._seen = [set(row[ignored:]) for row, ignored in rows]
        self._indices: Any = None  # of the seen tokens, in the flattened logits

    def apply_(self, logits: Tensor, last_tokens: Sequence[int]) -> None:
        array = logits.numpy()
        values, size = array.reshape(-1), array.shape[1]
        new = [(row, token) for row, token in enumerate(last_tokens) if token not in self._seen[row]]
        if self._indices is None:
            self._indices = np.empty(0, np.int64)
            new += [(row, token) for row, seen in enumerate(self._seen) for token in seen]
        for row, token in new:
            self._seen[row].add(token)
        if indices := [row * size + token for row, token in new if 0 <= token < size]:
            self._indices = np.concatenate([self._indices, indices])
        seen = values[self._indices]
        values[self._indices] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)


def _ignored_lengths(processor: Any, sequences: int) -> list[int]:
    lengths = processor.prompt_ignore_length
    return lengths.tolist() if isinstance(lengths, Tensor) else [lengths or 0] * sequences


def _is_user_code(callback: Any) -> bool:
    """Whether it might change the model or look into the cache."""
    if type(callback) is generation.StoppingCriteriaList:
        return any(map(_is_user_code, callback))
    known = type(callback).__module__.startswith(("transformers.", "mxquant."))
    return callback is not None and (not known or isinstance(callback, generation.PrefixConstrainedLogitsProcessor))


def _pop_warpers(processors: list[Any]) -> dict[str, Any]:
    """Remove the last processors if the kernels can apply them, and return their settings."""
    settings = {}
    for kind, name in reversed(_WARPERS.items()):
        last = processors[-1] if processors else None
        masks = getattr(last, "filter_value", -math.inf) == -math.inf and getattr(last, "min_tokens_to_keep", 1) == 1
        if type(last) is kind and masks:
            settings[name] = getattr(processors.pop(), name)
    return settings


def _min_length(processor: Any) -> tuple[int, list[int]]:
    """The length below which some tokens are ruled out, and those tokens."""
    if type(processor) is generation.MinLengthLogitsProcessor:
        return processor.min_length, processor.eos_token_id.flatten().tolist()
    return processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id.flatten().tolist()
