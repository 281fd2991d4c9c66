"""Choosing the next token of each sequence from its logits."""

import ctypes
import math
import random
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from mxquant.backends import abi
from mxquant.engine.program import cpu_kernels


class Sampling(NamedTuple):
    """Each setting applies to what the ones before it leave. The defaults change nothing."""

    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0


class TokenChooser:
    """Draws tokens with these settings, or without any takes the likeliest. torch's generator gives the seed."""

    def __init__(self, sequences: int, sampling: Sampling | None) -> None:
        self._kernels, self._settings = cpu_kernels(), abi.Sampling(**(sampling or Sampling())._asdict())
        self._random = sampling and random.Random(int(torch.randint(2**62, (), device="cpu")))
        self._tokens, self._uniforms = (ctypes.c_int64 * sequences)(), (ctypes.c_double * sequences)()
        self._logits: Tensor | None = None

    def __call__(self, logits: Tensor, banned: Collection[int] = ()) -> list[int]:
        """The tokens for logits of shape [sequences, vocabulary], other than the `banned` ones."""
        # Tensor methods are slow after a step has emptied the CPU's caches, so the last tensor's record is reused.
        if logits is not self._logits or logits.data_ptr() != self._rows.data:
            logits = self._describe(logits)
        values, size = self._values, self._rows.length
        places = [start + token for token in banned if 0 <= token < size for start in range(0, len(values), size)]
        saved = [values[place] for place in places]
        for place in places:
            values[place] = -math.inf
        if self._random:
            self._uniforms[:] = [self._random.random() for _ in self._uniforms]
        arguments = self._context, self._rows, self._settings, self._uniforms if self._random else None, self._tokens
        self._kernels.check(self._kernels.library.mxq_choose_tokens(*arguments))
        if -1 in (tokens := self._tokens[:]):
            if self._random:
                raise RuntimeError("cannot sample a token: the scores contain NaN or Inf, or rule out every token")
            tokens = logits.argmax(-1).tolist()
        for place, value in zip(places, saved, strict=True):
            values[place] = value
        return tokens

    def _describe(self, logits: Tensor) -> Tensor:
        if logits.dim() != 2 or len(logits) != len(self._tokens) or not logits.numel():
            raise ValueError(f"the scores must have shape [{len(self._tokens)}, vocabulary], not {list(logits.shape)}")
        self._logits = logits = logits.to("cpu", torch.float32).contiguous()
        self._context, self._rows = self._kernels.context(logits), abi.Dense(logits.data_ptr(), *logits.shape, 1)
        self._values = (ctypes.c_float * logits.numel()).from_address(self._rows.data)
        return logits
