"""Choosing the next token of each sequence from its logits."""

import ctypes
import random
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

    def __call__(self, logits: Tensor) -> list[int]:
        """The tokens for logits of shape [sequences, vocabulary]."""
        if logits.dim() != 2 or len(logits) != len(self._tokens) or not logits.numel():
            raise ValueError(f"the scores must have shape [{len(self._tokens)}, vocabulary], not {list(logits.shape)}")
        logits = logits.to("cpu", torch.float32).contiguous()
        if self._random:
            self._uniforms[:] = [self._random.random() for _ in self._uniforms]
        kernels, rows = self._kernels, abi.Dense(logits.data_ptr(), *logits.shape, 1)
        uniforms = self._uniforms if self._random else None
        kernels.check(
            kernels.library.mxq_choose_tokens(kernels.context(logits), rows, self._settings, uniforms, self._tokens)
        )
        tokens = self._tokens[:]
        if -1 in tokens and self._random:
            raise RuntimeError("cannot sample a token: the scores contain NaN or Inf, or rule out every token")
        return logits.argmax(-1).tolist() if -1 in tokens else tokens
