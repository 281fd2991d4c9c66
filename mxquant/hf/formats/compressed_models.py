"""Writing a model as compressed-tensors, by the rules of transformers and of the servers that read it."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from mxquant.checkpoint.records import field
from mxquant.hf.families import family_of
from mxquant.hf.folder.source import unloaded_tensors
from mxquant.hf.formats import compressed_tensors, experts, stock_rules, transforms
from mxquant.hf.formats.server_rules import ServerLayers
from mxquant.hf.formats.types import Export
from mxquant.quantize.defaults import dense_in_servers
from mxquant.quantize.siblings import sibling_groups
from mxquant.tensor import MXTensor, packed_only

_OWN_DTYPE = "mxquant_dtype"  # in the quantization_config: the model's dtype, where config.json has to give another


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state under the names and in the shapes that checkpoints of this architecture are published with."""
    conversions = getattr(model, "_weight_conversions", None)
    # Our quantizer keeps them, since `save_pretrained` has to clear the model's own.
    conversions = getattr(getattr(model, "hf_quantizer", None), "conversions", conversions)
    if conversions is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [conversion for conversion in usual if not isinstance(conversion, PrefixChange)]
    view = object.__new__(type(model))  # transformers takes the conversions from the model, which must not change.
    vars(view).update(vars(model), _weight_conversions=conversions)
    return revert_weight_conversion(view, state)


def _stored_state(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state with dense values for routers and the other layers that servers keep dense."""
    state, dense = dict(state), dense_in_servers(model)
    for layer, module in model.named_modules():
        if not isinstance(getattr(module, "weight", None), MXTensor):
            continue
        if not isinstance(weight := state.get(name := f"{layer}.weight"), MXTensor):
            raise ValueError(f"it cannot tie packed weights, such as {name}")
        if module in dense and weight.activations:
            raise ValueError(f"servers keep {layer} dense, and here it quantizes its activations")
        if module in dense:
            state[name] = weight.dequantize()
        elif not isinstance(module, nn.Linear):
            raise ValueError(f"that format packs only nn.Linear layers, and {name} is not one")
    if not any(isinstance(tensor, MXTensor) for tensor in state.values()):
        raise ValueError("only layers that servers keep dense are packed")
    return state


def _must_untie(model: Any, state: dict[str, Tensor]) -> bool:
    """Whether the config ties a weight that was packed by itself, as torchao's `quantize_` does to the head."""
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    for pair in declared.items():
        if all(name in state for name in pair) and any(isinstance(state[name], MXTensor) for name in pair):
            if len(declared) > 1:  # One setting governs them all.
                raise ValueError(f"transformers would tie {pair[0]} to {pair[1]}, which were packed apart")
            return True
    return False


class _Layout:
    """A model's tensors under the names and in the shapes of its checkpoint."""

    def __init__(self, model: Any, state: dict[str, Tensor]) -> None:
        self.model, self.state = model, _stored_state(model, state)
        self.stacks = family_of(model.config.get_text_config(decoder=True).model_type).expert_stacks
        try:
            with packed_only():
                self.split = experts.split(self.state, self.stacks) if self.stacks else self.state
                self.published = as_published(model, self.split)
        except NotImplementedError as error:
            raise ValueError(f"the weights cannot be converted to their published shapes: {error}") from None
        names = {id(tensor): name for name, tensor in self.split.items()}
        self.own_names = {name: names[id(t)] for name, t in self.published.items() if id(t) in names}
        kept = set(self.own_names.values())
        self.converted = {name: t for name, t in self.split.items() if name not in kept and t.dim() > 1}
        for name, tensor in self.converted.items():
            if tensor.dim() != 3 or ".experts." not in name:
                raise ValueError(f"transformers converts {name} as it loads, which works for experts only")
        self.published = unloaded_tensors(model) | self.published
        tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
        self.layers = ServerLayers(self.published, {name for name, own in self.own_names.items() if own in tables})
        self.rotated = transforms.rotated_layers(model, self.layers.packed, self.published)
        self.classes = stock_rules.model_classes(model, self.layers.schemes)

    def siblings(self) -> list[list[str]]:
        """Groups of stored weights that a server may fuse, by their stored names or by the model's dataflow."""
        stored = {own: name for name, own in self.own_names.items()}
        by_dataflow = [[stored[own] for own in group] for group in sibling_groups(stored, self.model)]
        return sibling_groups(self.published) + by_dataflow

    def _selectors(self, layers: set[str]) -> set[str]:
        """transformers goes by the model's own names, and servers by the published ones."""
        own = {self.own_names.get(f"{layer}.weight", layer).removesuffix(".weight") for layer in layers}
        return self.layers.selectors(layers) | (own - layers)

    def quantization_config(self) -> dict[str, Any]:
        linear = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        ignore = {name for name in linear if not isinstance(self.state.get(f"{name}.weight"), MXTensor)}
        ignore |= self._selectors(self.layers.weights.keys() - self.layers.packed.keys())
        head, schemes = self.model.get_output_embeddings(), self.layers.schemes
        heads = {f"{name}.weight" for name, module in self.model.named_modules() if module is head}
        # Given a class, SGLang would build a fused layer packed and skip its dense parts. Given names, it raises.
        # It also raises for MXFP4 experts, unless they are given by class or the whole config has their layout.
        only_experts = self.layers.only_mxfp4_experts()
        by_class = len(set(schemes.values())) == 1 and not self.layers.why_mixed() and not only_experts
        targets = {}
        for scheme in dict.fromkeys(schemes.values()):
            layers = {layer for layer in schemes if schemes[layer] == scheme}
            if by_class:  # In servers the output head is no Linear, so it is named all the same.
                heads_only = {layer for layer in layers if self.own_names.get(f"{layer}.weight") in heads}
                targets[scheme] = ["Linear", *sorted(self._selectors(heads_only))]
            else:
                targets[scheme] = sorted(self._selectors(layers) | self._other_names(layers))
        other_dense = self._dense_in_other_classes(ignore) if by_class else []
        rotated = {
            size: sorted(self.layers.selectors({layer for layer in self.rotated if self.rotated[layer] == size}))
            for size in sorted(set(self.rotated.values()))
        }
        config = compressed_tensors.describe(targets, sorted(ignore) + other_dense, only_experts)
        return config | transforms.describe(rotated)

    def _other_names(self, layers: set[str]) -> set[str]:
        """What each class calls these layers. transformers finds the experts that it stacks by their pattern alone."""
        if self.converted or (self.stacks and not self.stacks.in_transformers):
            layers = {layer for layer in layers if ".experts." not in layer}
        return {own for each in self.classes for layer, own in each.names.items() if layer in layers}

    def _dense_in_other_classes(self, known: set[str]) -> list[str]:
        """The entry of `ignore` for what other classes call the dense layers, and for the heads that they add.

        It is a pattern, because SGLang would also match a plain name against the end of a longer one.
        """
        packed = {own for each in self.classes for own in each.names.values()} | self.layers.schemes.keys()
        names = {name for each in self.classes for name in each.dense_layers()} - packed - known
        return [f"re:({'|'.join(map(re.escape, sorted(names)))})$"] if names else []

    def for_transformers(self, export: Export) -> Export:
        """The export with the settings that stock transformers needs. Raises ValueError if none would do."""
        model, config = self.model, export.quantization_config or {}
        if self.rotated:
            raise ValueError("transformers does not apply the Hadamard rotation to a layer's input")
        if self.stacks and not self.stacks.in_transformers and self.split.keys() != self.state.keys():
            raise ValueError(f"transformers cannot load the packed experts of a {type(model).__name__}")
        stock_rules.check_experts(self.converted, model.dtype)
        if not stock_rules.must_dequantize(model, self.published, self.classes, list(config["config_groups"].values())):
            return export
        config = {**config, "dequantize": True}
        # Expanding casts each weight to the model's dtype, even one that is kept in float32, such as T5's `wo`.
        kept = next((k for k, t in self.state.items() if k.endswith(".weight") and t.dtype == torch.float32), None)
        if kept is None or model.dtype == torch.float32:
            return export._replace(quantization_config=config)
        stock_rules.check_experts(self.converted, torch.float32)
        dtype = str(model.dtype).removeprefix("torch.")
        note = f"config.json asks for float32, because in {dtype} stock transformers would not keep {kept} in float32"
        config[_OWN_DTYPE] = dtype
        return export._replace(quantization_config=config, settings={"dtype": "float32"}, notes=(*export.notes, note))


def write(model: Any, state: dict[str, Tensor], tokenizer: Any, by_default: bool = False) -> Export:
    """The model as compressed-tensors. A ValueError says why its reader would not get it right.

    If the user named no format, the reader is stock transformers. Otherwise it may also be vLLM or SGLang. In neither
    case is anything written that one of the three would load and get wrong.
    """
    layout = _Layout(model, state)
    # A model on the meta device is only being checked, and its weights stay whole.
    is_meta = any(tensor.is_meta for tensor in state.values())
    tensors, metadata = (layout.published, {}) if is_meta else compressed_tensors.flatten(layout.published)
    if reason := layout.layers.why_misread(model, layout.siblings(), tensors):
        raise ValueError(reason)
    no_kernel, unloadable = layout.layers.why_no_kernel(model.dtype), layout.layers.why_unloadable()
    if no_kernel and not by_default:
        raise ValueError(no_kernel)
    note = f"vLLM and SGLang cannot load this checkpoint, as {unloadable}" if unloadable else no_kernel
    config, notes = layout.quantization_config(), (note,) if note else ()
    export = Export(tensors, metadata, config, _must_untie(model, state), notes=notes, runs_in_vllm=not note)
    try:
        return layout.for_transformers(export)
    except ValueError as error:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise
        if reason := unloadable or no_kernel:
            raise ValueError(f"{error}; nor can vLLM or SGLang load it, as {reason}") from None
        if by_default:
            raise ValueError(f"{error}; for vLLM, pass format='compressed-tensors'") from None
        note = f"only {'vLLM' if layout.rotated else 'servers'} and hf.load can open this checkpoint, as {error}"
        return export._replace(settings={"transformers_weights": stock_rules.REFUSAL}, notes=(note,))


def restore_config(config: dict[str, Any], quantization_config: dict[str, Any]) -> None:
    """Take out of a config.json the settings that `write` put there for stock transformers."""
    if config.get("transformers_weights") == stock_rules.REFUSAL:
        del config["transformers_weights"]
    if dtype := field(quantization_config, _OWN_DTYPE, str, None):
        config["dtype"] = dtype
