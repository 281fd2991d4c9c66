"""Decoding under a CUDA graph. Python takes longer to launch a token's thousand kernels than a GPU takes to run them.

transformers would get its graph from torch.compile, which takes a minute. A capture takes as long as two tokens.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from mxquant._torch_private import tree_leaves, tree_map_only

# Attention reads the whole KV cache, used or not, so the cache grows by this many tokens at a time.
_GROWTH = 512


@contextlib.contextmanager
def cuda_graph_decoding(model: Any, prompt_length: int) -> Iterator[dict[str, Any]]:
    """Yields the arguments with which one call of `model.generate` decodes under a graph, or none if it cannot."""
    cache = _static_cache(model, prompt_length) if _is_on_gpu(model) else None
    if cache is None:
        yield {}
        return
    model.get_compiled_call = lambda compile_config: _DecodingStep(model, prompt_length)
    try:
        yield {"cache": cache, "cache_implementation": None}
    finally:
        del model.get_compiled_call


def _is_on_gpu(model: Any) -> bool:
    return model.device.type == "cuda"


def _static_cache(model: Any, prompt_length: int) -> StaticCache | None:
    """A KV cache whose whole state is in tensors, if the model is a decoder that keeps no other state."""
    settings = model.generation_config
    one_sequence = (settings.num_beams or 1) == 1 and not settings.prompt_lookup_num_tokens
    if not (one_sequence and model._can_compile_fullgraph and not model.config.is_encoder_decoder):
        return None
    if settings.use_cache is False or settings.disable_compile or model.config.model_type.startswith("llama4"):
        return None
    capacity = (prompt_length // _GROWTH + 1) * _GROWTH
    cache = StaticCache(model.config, capacity)
    if not all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in cache.layers):
        return None
    # A sliding layer counts its tokens in Python, which a graph would not repeat. The mask alone applies the window.
    cache.layers = [StaticLayer(capacity) for _ in cache.layers]
    return cache


class _DecodingStep:
    """The model's call for one token. The first runs eagerly, which warms it up, and later ones replay a graph."""

    def __init__(self, model: Any, length: int) -> None:
        self._model, self._length = model, length
        self._can_capture: bool | None = None
        self._replay: Callable[[], Any] | None = None
        self._inputs: list[Any] = []

    def __call__(self, cache: StaticCache, **inputs: Any) -> Any:
        run = functools.partial(self._model, cache=cache)
        if self._can_capture is None:
            with _recording_syncs() as syncs:
                output = run(**inputs)
            self._can_capture = not syncs
        elif not self._can_capture:
            output = run(**inputs)
        else:
            if self._replay is None:
                static = tree_map_only(torch.Tensor, torch.clone, inputs)
                self._inputs, self._replay = tree_leaves(static), _capture(lambda: run(**static), self._model.device)
            for target, source in zip(self._inputs, tree_leaves(inputs), strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(source)
            output = self._replay()
        self._length += 1
        if self._length == cache.get_max_length():
            _grow(cache)
            self._replay = None
        return output


@contextlib.contextmanager
def _recording_syncs() -> Iterator[list[str]]:
    """Yields a list that afterwards holds a message for each time that the block synchronized with the GPU.

    A graph cannot synchronize. And a model that reads a value, as dynamic RoPE does, may branch at a later token.
    """
    syncs: list[str] = []
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    syncs += [text for warning in caught if "called a synchronizing" in (text := str(warning.message))]


def _capture(run: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that repeats `run`'s kernels, and returns its output, which each call overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        output = run()

    def replay() -> Any:
        graph.replay()
        return output

    return replay


def _grow(cache: StaticCache) -> None:
    for layer in cache.layers:
        layer.max_cache_len += _GROWTH
        layer.keys, layer.values = (F.pad(part, (0, 0, 0, _GROWTH)) for part in (layer.keys, layer.values))
