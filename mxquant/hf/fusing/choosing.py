"""transformers' logits processors and stopping criteria, as the decoding loop applies them to each token.

The commonest ones are reproduced without tensor operations, which would take longer than a small model's layers.
Every other one is called as transformers calls it: once for each token, in order.
"""

import math
from typing import Any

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


class Sequences:
    """The text so far. `extend` chooses the next token of each sequence, streams it, and notes which have ended."""

    def __init__(self, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.columns: list[list[int]] = []  # for each new position, the token of each sequence
        self.done = False
        self._ids, self._prompt, self._config, self._streamer = ids, ids.shape[1], config, streamer
        self._unfinished = [True] * len(ids)
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.runs_user_code = any(map(_is_user_code, [*processors, *criteria, streamer]))

        self._processors, self._min_lengths, settings = generation.LogitsProcessorList(processors), [], {}
        if self._scores is None:
            settings = _pop_warpers(self._processors) if config.do_sample else {}
            while self._processors and type(self._processors[-1]) in _MIN_LENGTHS:
                self._min_lengths.append(_min_length(self._processors.pop()))
        self._choose = TokenChooser(len(ids), Sampling(**settings) if config.do_sample else None)

        lengths = [each for each in criteria if type(each) is generation.MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is generation.EosTokenCriteria]
        self._max_length = min((each.max_length for each in lengths), default=math.inf)
        self._end_tokens = {token for each in ends for token in each.eos_token_id.flatten().tolist()}
        # A MaxLengthCriteria also warns when the text outgrows the model's context.
        quiet = [each for each in lengths if each.max_length <= (each.max_position_embeddings or math.inf)]
        self._criteria = generation.StoppingCriteriaList(each for each in criteria if each not in quiet + ends)
        pads = any(hasattr(each, "eos_token_id") for each in criteria) and config._pad_token_tensor is not None
        self._pad_token = int(config._pad_token_tensor) if pads else None

    @property
    def remaining(self) -> float:
        """How many more tokens there can be."""
        return self._max_length - self._prompt - len(self.columns)

    def ids(self) -> Tensor:
        if new := self.columns[self._ids.shape[1] - self._prompt :]:
            self._ids = torch.cat([self._ids, torch.tensor(new, device="cpu").T], 1)
        return self._ids

    def extend(self, logits: Tensor) -> list[int]:
        """Returns the new tokens."""
        if self._processors or self._scores is not None or self._logits is not None:
            raw = logits.clone()  # The caller reuses its memory, and a processor may keep what it gets.
            logits = self._processors(self.ids(), raw)
            if self._scores is not None:
                self._scores += (logits,)
            if self._logits is not None:
                self._logits += (raw,)
        length = self._prompt + len(self.columns)
        tokens = self._choose(logits, [token for least, ends in self._min_lengths if length < least for token in ends])
        if self._pad_token is not None:
            tokens = [token if live else self._pad_token for token, live in zip(tokens, self._unfinished, strict=True)]
        self.columns.append(tokens)

        stops = [token in self._end_tokens for token in tokens]
        if self._criteria:
            stops = list(map(max, stops, self._criteria(self.ids(), self._scores).tolist()))
        self._unfinished = [live and not stop for live, stop in zip(self._unfinished, stops, strict=True)]
        self.done = self.remaining <= 0 or not any(self._unfinished)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        return tokens

    def finish(self, cache: Any) -> Any:
        """What `generate` returns."""
        if self._streamer is not None:
            self._streamer.end()
        if not self._config.return_dict_in_generate:
            return self.ids()
        return GenerateDecoderOnlyOutput(sequences=self.ids(), scores=self._scores, logits=self._logits, cache=cache)


def _is_user_code(callback: Any) -> bool:
    """Whether it might change the model or look into the cache."""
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
