"""The methods that `fuse_` gives a model. Its `forward` is one call of the decoder kernels, or else its own."""

import collections
import contextvars
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from mxquant import _torch_private, backends
from mxquant._pickling import picklable
from mxquant.backends import abi
from mxquant.formats import DENSE_DTYPES
from mxquant.hf.fusing.cache import KVCache
from mxquant.hf.fusing.describe import Description
from mxquant.hf.fusing.errors import Unfusable
from mxquant.hf.fusing.methods import Method
from mxquant.hf.fusing.snapshot import PinnedWeights

_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
# Each may be set in the config or in the call. Any other value than this one needs the model's own forward.
_OPTIONS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "is_causal": True,
    "return_dict": True,
}
# transformers passes these down to the layers, which do not read them.
_IGNORED = ("num_items_in_batch", "token_type_ids")

# While a `generate` call runs: for each fused forward that it has called, the description with its pinned weights,
# or else why the model cannot be fused.
_pinned: contextvars.ContextVar[dict["FusedForward", tuple[Description, PinnedWeights] | str] | None] = (
    contextvars.ContextVar("pinned", default=None)
)


@picklable
class FusedGenerate(Method):
    """The model's `generate`, during which its weights are pinned, so that each token needs only a quick check."""

    name = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = _pinned.set({})
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _pinned.reset(outer)


@picklable
class FusedForward(Method):
    name = "forward"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.description: Description | None = None
        self.unfused_calls: collections.Counter[str] = collections.Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            try:
                return self.run(*args, **kwargs)
            except Unfusable as reason:
                self.unfused_calls[str(reason)] += 1
        return self.__wrapped__(*args, **kwargs)

    def _describe(self, model: Any) -> Description:
        """The description of the model as it is now."""
        if (pinned := _pinned.get()) is None:
            return self._current_description(model)
        held = pinned.get(self)
        if isinstance(held, str):  # Finding the obstacle again for each token would slow the unfused model down.
            raise Unfusable(held)
        if held is not None and held[0] is self.description and held[1].is_current():
            return held[0]
        try:
            description = self._current_description(model)
        except Unfusable as reason:
            pinned[self] = str(reason)
            raise
        pinned[self] = description, PinnedWeights(description.snapshot)
        return description

    def _current_description(self, model: Any) -> Description:
        description = self.description
        if description is None or not description.snapshot.is_current():
            self.description = None
            self.description = description = Description(model)
        return description

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The fused call. If it raises Unfusable, the cache holds what it held."""
        model = self.__wrapped__.__self__
        ids, mask, positions, cache, embeddings, use_cache = _inputs(model.config, args, kwargs)
        kernels = _kernels()
        description = self._describe(model)
        decoder, family = description.record, description.family
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()):
            raise Unfusable("gradients are enabled; use torch.no_grad() or torch.inference_mode()")

        embeddings = model.embed_tokens(ids) if embeddings is None else embeddings
        hidden = _working_copy(embeddings, decoder.width)
        if embeddings.dtype not in description.input_dtypes:
            raise Unfusable(f"the norms would turn embeddings in {embeddings.dtype} into float32")
        if family.multipliers:
            hidden *= model.embedding_multiplier
        sequences, tokens, _ = hidden.shape
        if cache is None and (model.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=model.config)
        if cache is None and mask is None and positions is not None and (positions.diff() != 1).any():
            raise Unfusable("the position ids pack several sequences into one")
        shapes = dict.fromkeys(range(decoder.layer_count), (decoder.key_heads, decoder.head_size))
        kv_cache = KVCache(cache, shapes, sequences, embeddings.dtype)
        kv_cache.reserve(tokens)
        seen = kv_cache.position
        mask = _padding(mask, sequences, seen + tokens)
        if positions is None:
            positions = torch.arange(seen, seen + tokens, device="cpu").unsqueeze(0)
        cos, sin = _angles(model, hidden, positions)

        step = abi.Step(
            hidden.data_ptr(), sequences, tokens, cos.data_ptr(), sin.data_ptr(), len(cos) * tokens, cos.shape[2]
        )
        step.mask, step.mask_length = None if mask is None else mask.data_ptr(), seen + tokens
        step.caches, step.position = kv_cache.records, seen
        if (status := kernels.library.mxq_run_decoder(kernels.context(hidden), decoder, step)) == abi.INVALID_ARGUMENT:
            raise Unfusable("the sizes of the layers or of the cache do not agree")
        kernels.check(status)
        kv_cache.advance(tokens)
        kv_cache.commit()
        output = MoeModelOutputWithPast if family.router else BaseModelOutputWithPast
        return output(last_hidden_state=hidden.to(embeddings.dtype), cache=cache)


def _inputs(config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The values of `_INPUTS`, from a call that asks for nothing else."""
    given, settings = dict(zip(_INPUTS, args, strict=False), **kwargs), vars(config)
    if len(given) != len(args) + len(kwargs) or (given.get("input_ids") is None) == (
        given.get("inputs_embeds") is None
    ):
        raise Unfusable("the arguments do not fit the model")
    inputs = [given.pop(name, None) for name in _INPUTS]
    for name, usual in _OPTIONS.items():
        value = given.pop(name, settings.get(name, settings.get(f"_{name}")))
        if value is not None and value is not usual:
            raise Unfusable(f"{name} is {value}")
    for name, value in given.items():
        if value is not None and name not in _IGNORED:
            raise Unfusable(f"the call passes {name}")
    return inputs


def _kernels() -> backends.Kernels:
    kernels = backends.select_cpu()
    if not isinstance(kernels, backends.Kernels) or not kernels.runs_layers:
        raise Unfusable(f"the {kernels.name} backend has no decoder kernels")
    if torch.is_autocast_enabled("cpu"):
        raise Unfusable("autocast is on")
    if not _torch_private.can_bypass_modules():
        raise Unfusable("a mode, transform, tracer or global hook is watching each op")
    return kernels


def _working_copy(embeddings: Tensor, width: int) -> Tensor:
    if torch.is_grad_enabled() and embeddings.requires_grad:
        raise Unfusable("the embeddings need a gradient")
    usable = embeddings.is_cpu and _torch_private.is_plain(embeddings) and embeddings.dtype in DENSE_DTYPES
    if not usable or embeddings.shape[2:] != (width,) or not embeddings.numel():
        raise Unfusable(f"the embeddings are not floats of shape [sequences, tokens, {width}] on the CPU")
    return embeddings.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _padding(mask: Any, sequences: int, length: int) -> Tensor | None:
    """The mask as contiguous bytes, or None if nothing is padding."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != (sequences, length):
        raise Unfusable("the attention mask does not have one entry for each token so far")
    return None if mask.all() else mask.to("cpu", torch.bool).contiguous()


def _angles(model: Any, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """From the model's own module, so that every kind of scaled RoPE works."""
    if positions.shape not in (hidden.shape[:2], (1, hidden.shape[1])):
        raise Unfusable("the position ids do not have one entry for each new token")
    cos, sin = model.rotary_emb(hidden, positions)
    size = model.layers[0].self_attn.head_dim
    if cos.shape != sin.shape or cos.shape not in ((*positions.shape, size), (*positions.shape, size // 2)):
        raise Unfusable("the rotary embedding covers only a part of each head")
    return cos.float().contiguous(), sin.float().contiguous()
