"""From a transformers model to a program of the engine, which is built again whenever the model changes."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from mxquant.engine import Buffer, Builder, Matrix, Program, Unfusable
from mxquant.formats import DENSE_DTYPES
from mxquant.hf.families import FAMILIES, Family
from mxquant.hf.fusing.guards import Guards
from mxquant.hf.fusing.masks import MaskRule
from mxquant.hf.fusing.reading import Reader, Tracked

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
}


class RecurrentState(NamedTuple):
    layer: int
    kind: Literal["conv", "recurrent"]
    shape: tuple[int, ...]  # for one sequence, in transformers' layout


@dataclass
class Interface:
    """What a program needs from each call, and what it keeps between calls."""

    # By the keyword of `forward` that holds them, with the module that computes them from ids if it is not given.
    embeddings: dict[str, tuple[Buffer, nn.Module]] = field(default_factory=dict)
    position_inputs: list[tuple[Buffer, Callable[[Tensor], Tensor]]] = field(default_factory=list)
    # The ranges of positions, as (first, end), in which the rotary frequencies depend on the length of the call.
    rope_switches: list[tuple[int, float]] = field(default_factory=list)
    kv_shapes: dict[int, tuple[int, int]] = field(default_factory=dict)  # (key heads, head size) by layer
    masks: dict[str | None, MaskRule] = field(default_factory=dict)  # by the type of layer
    shared_kv: set[int] = field(default_factory=set)  # layers whose keys and values a later layer reads
    states: list[RecurrentState] = field(default_factory=list)
    # The embeddings' dtypes in which the model would also keep its cache and its output.
    dtypes: set[torch.dtype] = field(default_factory=lambda: set(DENSE_DTYPES))
    # Keywords of `forward` that do not change its result. transformers passes these down to the layers.
    ignored: set[str] = field(default_factory=lambda: {"num_items_in_batch", "token_type_ids"})
    output_class: Any = BaseModelOutputWithPast
    rounds_activations: bool = False
    has_experts: bool = False


class ModelBuilder(Builder):
    """The builder that a family's program gets. With `generates`, the program starts from token ids."""

    def __init__(self, root: nn.Module, generates: bool) -> None:
        super().__init__()
        self.reader, self.interface, self.generates = Reader(root, self.names), Interface(), generates
        self.family = Family()

    def decoder(self, model: Tracked) -> Buffer:
        """Append the program of the model's family. Returns the hidden states after the final norm."""
        self.family = decoder_family(model._target) or Family()
        self.reader.check_attention(model.config._attn_implementation)
        if (count := len(list(model.layers))) != model.config.num_hidden_layers or not count:
            raise Unfusable(f"the model has {count} layers, and its config {model.config.num_hidden_layers}")
        return importlib.import_module(f"{__package__}.programs.{self.family.program}").program(self, model)

    def expect(self, module: Tracked, *class_names: str) -> Tracked:
        """Accept a module that is not of the family's own classes, but of one of these in torch or transformers."""
        return module._enter(*class_names)

    def layer(self, module: Tracked) -> Matrix:
        """The matrix of an `nn.Linear`."""
        return self.matrix(self.expect(module, "Linear").weight, module.bias)

    def activation(self, module: Tracked) -> str:
        """The engine's name for an activation module."""
        return _ACTIVATIONS[type(self.expect(module, *_ACTIVATIONS)._target).__name__]

    def embedding(self, module: Tracked, width: int, argument: str = "inputs_embeds") -> Buffer:
        """The module's output for the tokens, or `forward`'s keyword `argument`."""
        if module is None:
            raise Unfusable("the model has no embedding")
        if not self.generates:
            self.interface.embeddings[argument] = self.input(width), module._target
            return self.interface.embeddings[argument][0]
        if type(module._target) is nn.Embedding:
            self.expect(module, "Embedding")
        if module.max_norm is not None:
            raise Unfusable(f"{module._path} has a max_norm")
        factor = self.reader.guards.record(_embedding_scale, module._target)
        self.interface.embeddings[argument] = self.embed(self.matrix(module.weight), factor), module._target
        return self.interface.embeddings[argument][0]

    def position_input(self, function: Callable[[Tensor], Tensor], width: int) -> Buffer:
        """`function(position_ids)`, of shape [sequences or 1, tokens, width]. No op may change it."""
        self.interface.position_inputs.append((buffer := self.input(width), function))
        return buffer

    def angles(self, rotary: Tracked, size: int, layer_type: str | None = None) -> Buffer:
        """The input of `rope` for `size` values of a head. The model's module computes it, so any scaled RoPE works."""
        if self.generates:  # The loop computes many positions ahead.
            kind, settings = rotary.rope_type, rotary.config.rope_parameters
            kind, settings = (kind[layer_type], settings[layer_type]) if layer_type else (kind, settings)
            if kind == "longrope":  # It has other frequencies for a call that goes past the original context.
                context = settings["original_max_position_embeddings"]
                self.interface.rope_switches.append((context - 1, context + 1))
            elif "dynamic" in kind:
                self.interface.rope_switches.append((rotary.original_max_seq_len - 1, math.inf))
        arguments = [layer_type] if layer_type else []
        return self.position_input(functools.partial(_angles, rotary._target, size, arguments), size)

    def attention(
        self, queries: Buffer, keys: Buffer, values: Buffer, layer: int, head_size: int, scale: float, **options: Any
    ) -> Buffer:
        """`attend`, with keys and values that go to the cache of `layer`."""
        self.interface.kv_shapes[layer] = shape = keys.width // head_size, head_size
        return self.attend(queries, keys, values, layer, shape, scale, **options)

    def shared_attention(self, queries: Buffer, layer: int, scale: float, **options: Any) -> Buffer:
        """`attend` over the keys and values of an earlier layer."""
        self.interface.shared_kv.add(layer)
        return self.attend(queries, None, None, layer, self.interface.kv_shapes[layer], scale, **options)

    def recurrent_state(self, layer: int, kind: Literal["conv", "recurrent"], shape: tuple[int, ...]) -> int:
        """The `state` for an op that updates float32 values of this shape for each sequence."""
        self.interface.states.append(RecurrentState(layer, kind, shape))
        return len(self.interface.states) - 1

    def refuse_in_training(self, module: Tracked, amount: str) -> None:
        """Refuse a module that adds noise, such as dropout. `amount` names its attribute that says how much."""
        if getattr(module, amount, 0) and module.training:
            raise Unfusable(f"the model is in training mode, with {amount}")


def _embedding_scale(module: Any, _: str) -> float:
    return module.embed_scale.to(module.weight.dtype).item() if hasattr(module, "embed_scale") else 1


def _angles(rotary: nn.Module, size: int, arguments: list[str], positions: Tensor) -> Tensor:
    if positions.dim() == 3 and len(positions) == 4:  # Multimodal RoPE's three axes follow the position in the text.
        positions = positions[1:]
    cos, sin = rotary(torch.empty(0, dtype=torch.float32, device="cpu"), positions, *arguments)
    if cos.shape != sin.shape or cos.shape[-1] not in (size, size // 2):
        raise Unfusable("the rotary embedding covers another part of each head")
    return torch.cat([cos[..., : size // 2], sin[..., : size // 2]], -1)


def decoder_family(module: Any) -> Family | None:
    """The family of which the module is the stack of decoder layers, if it has a program."""
    kind = module.__class__
    if not kind.__module__.startswith("transformers.") or "layers" not in dict(module.named_children()):
        return None
    family = FAMILIES.get(getattr(getattr(kind, "config_class", None), "model_type", ""))
    is_decoder = family and family.program and kind.__name__ in (f"{family.prefix}Model", f"{family.prefix}TextModel")
    return family if is_decoder else None


class PinnedProgram(NamedTuple):
    """A program that matches its model. The weights stay alive as long as this object does."""

    program: Program
    interface: Interface
    guards: Guards
    weights: list[torch.UntypedStorage]


class ProgramCache:
    """The latest program that `write(builder, model)` gave for one model, or why it gave none."""

    def __init__(self, write: Callable[[ModelBuilder, Tracked], Buffer], generates: bool) -> None:
        self._write, self._generates = write, generates
        self._latest: tuple[Guards, tuple[Program, Interface] | str] | None = None

    def load(self, model: nn.Module) -> PinnedProgram:
        if (latest := self._latest) is not None:
            guards, result = latest
            if isinstance(result, str):
                if guards.are_current():
                    raise Unfusable(result)
            # The weights are held first: while they are, no other tensor can have their addresses.
            elif (weights := result[0].hold()) is not None and guards.are_implied_or_current():
                return PinnedProgram(*result, guards, weights)
        self._latest, builder = None, ModelBuilder(model, self._generates)
        guards, interface = builder.reader.guards, builder.interface
        try:
            # A fused `forward` runs inside the model's own hooks, while the decoding loop would skip them.
            root = Tracked(builder.reader, model)._enter(hooks_run=not self._generates)
            program, weights = builder.finish(self._write(builder, root))
        except Unfusable as reason:
            self._latest = guards, str(reason)
            raise
        interface.rounds_activations = builder.rounds_activations
        self._latest = guards, (program, interface)
        return PinnedProgram(program, interface, guards, weights)
