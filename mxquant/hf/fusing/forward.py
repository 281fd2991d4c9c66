"""The `forward` that `fuse_` gives a model's decoder: its program, or for a call that this cannot run, its own code."""

import collections
import functools
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mxquant import _torch_private
from mxquant._pickling import picklable
from mxquant.engine import Buffer, Program, Runner, Unfusable, cpu_kernels
from mxquant.formats import DENSE_DTYPES
from mxquant.hf.fusing.builder import Interface, ModelBuilder, ProgramCache
from mxquant.hf.fusing.masks import read_masks
from mxquant.hf.fusing.methods import Method
from mxquant.hf.fusing.state import State

# Each may be set in the config or in the call. Any other value than this one needs the model's own forward.
_OPTIONS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "is_causal": True,
    "return_dict": True,
}
# A prompt runs in chunks of about this many tokens in all, which bounds the memory for activations.
_CHUNK_ROWS, _SHORTEST_CHUNK = 512, 64


@picklable
class FusedForward(Method):
    name = "forward"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.programs = ProgramCache(ModelBuilder.decoder, generates=False)
        self.unfused_calls: collections.Counter[str] = collections.Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            try:
                return self.run(*args, **kwargs)
            except Unfusable as reason:
                self.unfused_calls[str(reason)] += 1
        return self.__wrapped__(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The fused call. If it raises, the cache holds what it held."""
        model = self.model
        parameters = _parameters(type(model).forward)
        check_environment()
        loaded = self.programs.load(model)
        interface, given = loaded.interface, dict(zip(parameters, args, strict=False), **kwargs)
        ids, mask, positions, cache, use_cache = (
            given.get(name) for name in ("input_ids", "attention_mask", "position_ids", "cache", "use_cache")
        )
        if len(given) != len(args) + len(kwargs) or (ids is None) == (given.get("inputs_embeds") is None):
            raise Unfusable("the arguments do not fit the model")
        check_arguments(model.config, given, {"input_ids", "logits_to_keep", *interface.embeddings, *interface.ignored})
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()):
            raise Unfusable("gradients are enabled; use torch.no_grad() or torch.inference_mode()")

        inputs = _embeddings(interface, ids, given)
        embeddings = inputs[interface.embeddings["inputs_embeds"][0]]
        (sequences, tokens, _), dtype = embeddings.shape, embeddings.dtype
        if cache is None and (model.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=model.config)
        if cache is None and mask is None and positions is not None and (positions.diff() != 1).any():
            raise Unfusable("the position ids pack several sequences into one")
        state = open_state(cache, interface, sequences, dtype)
        padding, last_seen = read_masks(mask, interface.masks, sequences, state.length, tokens)
        state.set_mask(padding, last_seen)
        if positions is None:
            positions = torch.arange(state.length, state.length + tokens, device="cpu").unsqueeze(0)
        inputs |= position_inputs(interface, positions, sequences, tokens)
        # Without a cache, the layers reuse one another's memory for keys and values, so all tokens go at once. They
        # also do if some attend to later ones.
        at_once = cache is None or last_seen is not None
        chunk = tokens if at_once else min(tokens, max(_SHORTEST_CHUNK, _CHUNK_ROWS // sequences))
        # A decoder that takes `logits_to_keep` may return only that many hidden states.
        kept = given.get("logits_to_keep") if "logits_to_keep" in parameters else None
        skipped = tokens - kept if type(kept) is int and 0 < kept < tokens and not at_once else 0
        hidden = embeddings.new_empty(sequences, tokens - skipped, loaded.program.output.width)
        _run_in_chunks(loaded.program, state, inputs, hidden, skipped, chunk)
        state.commit()
        return interface.output_class(last_hidden_state=hidden, cache=cache)


def _run_in_chunks(
    program: Program, state: State, inputs: dict[Buffer, Tensor], out: Tensor, skipped: int, chunk: int
) -> None:
    """Fill `out` with the outputs for all tokens but the first `skipped`."""
    sequences, tokens = len(out), skipped + out.shape[1]
    runner = Runner(program, sequences * chunk)
    for first, end in itertools.pairwise([*range(0, skipped, chunk), *range(skipped, tokens, chunk), tokens]):
        for buffer, values in inputs.items():
            runner.view(buffer, sequences, end - first).copy_(values[:, first:end])
        state.append(runner, end - first, first >= skipped)
        if first >= skipped:
            out[:, first - skipped : end - skipped] = runner.view(program.output, sequences, end - first)


@functools.cache
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:-1]  # between `self` and `**kwargs`


def check_environment() -> None:
    cpu_kernels()
    if torch.is_autocast_enabled("cpu"):
        raise Unfusable("autocast is on")
    if not _torch_private.can_bypass_modules():
        raise Unfusable("a mode, transform, tracer or global hook is watching each op")


def check_arguments(config: Any, given: dict[str, Any], also_known: set[str]) -> None:
    """Refuse a call that asks for more than the last hidden states of a causal decoder."""
    known, settings = {"attention_mask", "position_ids", "cache", "use_cache", *_OPTIONS, *also_known}, vars(config)
    for name, usual in _OPTIONS.items():
        value = given.get(name, settings.get(name, settings.get(f"_{name}")))
        if value is not None and value is not usual:
            raise Unfusable(f"{name} is {value}")
    for name, value in given.items():
        if value is not None and name not in known:
            raise Unfusable(f"the call passes {name}")


def _embeddings(interface: Interface, ids: Tensor | None, given: dict[str, Any]) -> dict[Buffer, Tensor]:
    """Each as [sequences, tokens, width]."""
    inputs: dict[Buffer, Tensor] = {}
    for name, (buffer, module) in interface.embeddings.items():
        if given.get(name) is None and ids is None:
            raise Unfusable(f"the call passes neither input_ids nor {name}")
        x = module(ids) if given.get(name) is None else given[name]
        if torch.is_grad_enabled() and x.requires_grad:
            raise Unfusable("the embeddings need a gradient")
        x = x.flatten(2) if inputs and x.dim() > 3 else x  # Per-layer inputs have a dimension for the layer.
        usable = x.is_cpu and _torch_private.is_plain(x) and x.dtype in DENSE_DTYPES and x.numel()
        if not usable or x.shape != (*next(iter(inputs.values()), x).shape[:2], buffer.width):
            raise Unfusable(f"the embeddings are not floats of shape [sequences, tokens, {buffer.width}] on the CPU")
        inputs[buffer] = x
    return inputs


def open_state(cache: Any, interface: Interface, sequences: int, dtype: torch.dtype) -> State:
    if dtype not in interface.dtypes:
        raise Unfusable(f"the norms would turn embeddings in {dtype} into float32")
    return State(cache, interface, sequences, dtype)


def position_inputs(interface: Interface, positions: Tensor, sequences: int, tokens: int) -> dict[Buffer, Tensor]:
    """Each as [sequences, tokens, width]. Multimodal models put a dimension for their axes before the positions'."""
    inputs = {}
    if positions.shape[-2:] in ((sequences, tokens), (1, tokens)):
        inputs = {buffer: function(positions) for buffer, function in interface.position_inputs}
    if len(inputs) != len(interface.position_inputs) or any(x.dim() != 3 for x in inputs.values()):
        raise Unfusable("the position ids do not have one entry for each new token")
    return {buffer: x.expand(sequences, tokens, buffer.width) for buffer, x in inputs.items()}
