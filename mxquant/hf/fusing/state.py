"""What a program keeps between tokens, for the length of one call: keys and values, and recurrent states."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from mxquant.backends import abi
from mxquant.engine import Runner, Unfusable
from mxquant.hf.fusing.builder import Interface, RecurrentState
from mxquant.hf.fusing.cache import KVCache


class State:
    """Continues from a transformers cache, which changes only on `commit`: an error or Ctrl-C leaves it as it was."""

    def __init__(self, cache: Any, interface: Interface, sequences: int, dtype: torch.dtype) -> None:
        self._cache, self._kinds, self._dtype = cache, interface.states, dtype
        self._kv = KVCache(cache, interface.kv_shapes, sequences, dtype, shared=interface.shared_kv)
        self._recurrent = [_working_copy(cache, state, sequences) for state in interface.states]
        self._committed = self.length
        addresses = (ctypes.c_void_p * len(self._recurrent))(*map(Tensor.data_ptr, self._recurrent))
        self.step = abi.Step(sequences=sequences, states=addresses)

    @property
    def length(self) -> int:
        """How many tokens of each sequence have been read."""
        return self._kv.position

    def set_mask(self, mask: Tensor | None, last_seen: Tensor | None = None) -> None:
        """Contiguous booleans [sequences, at least the length after the next `append`], False for padding.

        `last_seen` is int32 [sequences, tokens] for that `append`: the last of its tokens that each one attends to.
        """
        self._masks, self.step.last_seen = (mask, last_seen), None if last_seen is None else last_seen.data_ptr()
        self.step.mask, self.step.mask_pitch = (None, 0) if mask is None else (mask.data_ptr(), mask.shape[1])

    def append(self, runner: Runner, tokens: int, needs_output: bool = True) -> None:
        """Run the program on the next tokens of each sequence."""
        self._kv.reserve(tokens)
        self.step.caches, self.step.position, self.step.tokens = self._kv.records, self.length, tokens
        runner.run(self.step, needs_output)
        self._kv.advance(tokens)

    def snapshot(self) -> tuple[int, list[Tensor]]:
        return self.length, [state.clone() for state in self._recurrent]

    def truncate(self, length: int, snapshot: tuple[int, list[Tensor]]) -> None:
        """Go back to `length` tokens. Recurrent states cannot drop tokens, and go back to the snapshot instead."""
        if length < self.length and self._recurrent:
            length, saved = snapshot
            for state, values in zip(self._recurrent, saved, strict=True):
                state.copy_(values)
        self._kv.advance(length - self.length)

    def commit(self) -> None:
        if self._cache is None:
            return
        self._kv.commit()
        for (index, kind, _), values in zip(self._kinds, self._recurrent, strict=True):
            layer = self._cache.layers[index]
            if kind == "recurrent":
                layer.update_recurrent_state(values)
            else:  # A convolution's state is its last inputs, which the layer takes for new tokens.
                layer.update_conv_state(values.to(self._dtype))
                layer.cumulative_length_linear += self.length - self._committed - values.shape[-1]
        self._committed = self.length


def _working_copy(cache: Any, state: RecurrentState, sequences: int) -> Tensor:
    values = torch.zeros(sequences, *state.shape, dtype=torch.float32, device="cpu")
    if cache is None:
        return values
    layer: Any = cache.layers[state.layer] if state.layer < len(cache.layers) else None
    if type(layer) is not LinearAttentionLayer or layer.record_past:
        raise Unfusable("the cache lacks a recurrent layer, or records its past states")
    if layer.has_previous_state[0]:
        held = (layer.recurrent_states if state.kind == "recurrent" else layer.conv_states)[0]
        if held.shape != values.shape or held.requires_grad:
            raise Unfusable("the cache holds recurrent states of another shape, or with gradients")
        values.copy_(held)
    return values
