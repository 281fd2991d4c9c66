"""Batches of a model's inputs, as `gptq_` and `compare` take them."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mxquant._torch_private import uncompiled
from mxquant.accuracy.isolation import ModelState, copy_inputs

IGNORED = -100  # a label that transformers leaves out of its loss
_FIRST_SEED = 0x6D780000  # large, since the batches themselves may have been drawn with a small seed


class Batch(NamedTuple):
    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # the arguments of both kinds, by the names that `forward` has for them
    masks: list[Tensor]  # False at padding: of the input, and then of the decoder if there is an encoder too
    select: Callable[[Any], Any] | None = None  # picks the part of the output that counts

    def run(self, model: nn.Module, parameters: dict[str, Tensor] | None = None) -> Any:
        """The model's output, with `parameters` in place of its own.

        The model gets a copy of the inputs, since it may write to them. Callers protect the model with a `ModelState`.
        """
        device = next((parameter.device for parameter in model.parameters()), None)
        args, kwargs = copy_inputs((self.args, self.kwargs), device)
        # Some models draw noise in evaluation too. Different noise in two runs would look like rounding error.
        gpus = [device.index] if device is not None and device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            for generator in torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus):
                generator.manual_seed(_FIRST_SEED + self.number)
            output = functional_call(model, parameters, args, kwargs) if parameters else model(*args, **kwargs)
        return output if self.select is None else self.select(output)

    @property
    def token_ids(self) -> Tensor | None:
        ids = self.args[0] if self.args else self.kwargs.get("input_ids")
        return ids if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) else None

    def rows(self, x: Tensor) -> Tensor:
        """x as a matrix. If it has a row for each token, the rows of padding tokens are left out."""
        return _unpadded(x, self.masks)

    def output_rows(self, x: Tensor) -> Tensor:
        """`rows` for the model's output, where only the decoder's mask applies."""
        return _unpadded(x, self.masks[-1:])

    def first_tokens(self, x: Tensor) -> Tensor | None:
        """Which of `rows(x)` belong to the first token of a sequence. None unless x has a row for each token."""
        ids = self.token_ids
        if ids is None or ids.dim() != 2 or x.shape[:-1] not in (ids.shape, (ids.numel(),)):
            return None
        kept = next((mask for mask in self.masks if mask.shape == ids.shape), torch.ones_like(ids, dtype=torch.bool))
        return self.rows((kept & (kept.cumsum(1) == 1)).reshape(*x.shape[:-1], 1)).flatten().to(x.device)


def _unpadded(x: Tensor, masks: list[Tensor]) -> Tensor:
    """Where two masks fit, x could belong to either, so a row stays if either keeps it."""
    rows = x.reshape(-1, x.shape[-1])
    fitting = [mask.flatten().to(x.device) for mask in masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
    return rows[torch.stack(fitting).any(0)] if fitting else rows


def as_batches(batches: Iterable[Any], model: nn.Module) -> list[Batch]:
    """Tuples and lists hold positional arguments, and mappings keyword ones. A lone tensor or mapping is one batch."""
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be an iterable of tensors, tuples or dicts, not {type(batches).__name__}")
    result = []
    for number, batch in enumerate(batches):
        args, kwargs = _arguments(number, batch)
        if not isinstance(batches, list | tuple):  # A loader may write the next batch into the same memory.
            args, kwargs = copy_inputs((args, kwargs))
        named = _by_name(number, args, uncompiled(model)) | kwargs
        result.append(Batch(number, args, kwargs, named, _masks(named, model)))
    if not result:
        raise ValueError("batches is empty; pass at least one batch of the model's inputs")
    return result


def _arguments(number: int, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list):
        return tuple(batch), {}
    advice = "; tokenize text first" if isinstance(batch, str) else ""
    raise TypeError(
        f"batch {number} must be a tensor, tuple or dict of the model's inputs, not {type(batch).__name__}{advice}"
    )


def _by_name(number: int, args: tuple[Any, ...], model: nn.Module) -> dict[str, Any]:
    try:
        return inspect.signature(model.forward).bind_partial(*args).arguments
    except ValueError:  # A forward that is not written in Python has no signature.
        return {}
    except TypeError:
        raise TypeError(
            f"batch {number} has {len(args)} items, which is more than {type(model).__name__}.forward takes; "
            "leave out the labels, as in `(x for x, y in loader)`"
        ) from None


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def is_causal(model: nn.Module) -> bool:
    """Whether a model that is given token ids predicts each from those before it. True for a plain module."""
    return getattr(model, "can_generate", lambda: True)() and not is_encoder_decoder(model)


def _masks(named: dict[str, Any], model: nn.Module) -> list[Tensor]:
    matrices = {name: x for name, x in named.items() if isinstance(x, Tensor) and x.dim() == 2}
    masks = [matrices["attention_mask"] != 0] if "attention_mask" in matrices else []
    ids = matrices.get("labels", matrices.get("decoder_input_ids"))
    if ids is None or not is_encoder_decoder(model):
        return masks
    decoder = matrices.get("decoder_attention_mask", ids != IGNORED) != 0
    return [*(masks or [torch.ones_like(decoder)]), decoder]


@contextlib.contextmanager
def overriding(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Within the block, this instance's attribute `name` is `value`."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Run eagerly, without dropout or gradients, and then give each module its own mode back."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def evaluating_unchanged(model: nn.Module) -> Iterator[None]:
    """`evaluating`, which also undoes what the model's own `eval()` does, such as merging an adapter into a weight."""
    state = ModelState(model)
    try:
        with state:
            model.eval()
        with evaluating(model):
            yield
    finally:
        state.restore()
