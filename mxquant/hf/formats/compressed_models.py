"""Writing a model as compressed-tensors, by the rules of transformers and of the servers that read it."""

from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from mxquant.checkpoint.records import field
from mxquant.hf.folder.source import unloaded_tensors
from mxquant.hf.formats import compressed_tensors, experts, stock_rules
from mxquant.hf.formats.server_rules import ServerLayers
from mxquant.hf.formats.types import Export
from mxquant.quantize.defaults import dense_in_servers
from mxquant.tensor import MXTensor, packed_only

_OWN_DTYPE = "mxquant_dtype"  # in the quantization_config: the model's dtype, where config.json has to give another


class PublishedNames:
    """A model's conversions to the names and shapes that checkpoints of its architecture are published with."""

    def __init__(self, model: Any) -> None:
        self.model = model
        conversions = getattr(model, "_weight_conversions", None)
        # Our quantizer keeps them, since `save_pretrained` has to clear the model's own.
        conversions = getattr(getattr(model, "hf_quantizer", None), "conversions", conversions)
        if conversions is None:
            usual = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [conversion for conversion in usual if not isinstance(conversion, PrefixChange)]
        self._weight_conversions = conversions

    def __getattr__(self, name: str) -> Any:  # transformers takes the conversions from the model
        return getattr(self.model, name)

    def convert(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self, state)


def _expand_small_layers(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state with the dense values of each packed router, or other layer that servers would not read packed."""
    state, dense = dict(state), dense_in_servers(model)
    for layer, module in model.named_modules():
        if module in dense and isinstance(weight := state.get(name := f"{layer}.weight"), MXTensor):
            if weight.activations:
                raise ValueError(f"servers keep {layer} dense, and here it quantizes its activations")
            state[name] = weight.dequantize()
    if not any(isinstance(tensor, MXTensor) for tensor in state.values()):
        raise ValueError("only layers that servers keep dense are packed")
    return state


def _check_layers(model: Any, state: dict[str, Tensor]) -> None:
    """Refuse packed matrices that are not the weight of one linear layer."""
    for layer, module in model.named_modules():
        if not isinstance(getattr(module, "weight", None), MXTensor):
            continue
        if f"{layer}.weight" not in state:
            raise ValueError(f"it cannot tie packed weights, such as {layer}.weight")
        if not isinstance(module, nn.Linear) and isinstance(state[f"{layer}.weight"], MXTensor):
            raise ValueError(f"it holds the weights of nn.Linear layers, and {layer}.weight is not one")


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
        self.model, self.state = model, _expand_small_layers(model, state)
        _check_layers(model, self.state)
        self.stacks = experts.stacks_of(model)
        try:
            with packed_only():
                self.split = experts.split(self.state, self.stacks) if self.stacks else self.state
                self.published = PublishedNames(model).convert(self.split)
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

    def _selectors(self, layers: set[str]) -> set[str]:
        """transformers goes by the model's own names, and servers by the published ones."""
        own = {self.own_names.get(f"{layer}.weight", layer).removesuffix(".weight") for layer in layers}
        return self.layers.selectors(layers) | (own - layers)

    def quantization_config(self) -> dict[str, Any]:
        linear = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        ignore = {name for name in linear if not isinstance(self.state.get(f"{name}.weight"), MXTensor)}
        ignore |= self._selectors(self.layers.weights.keys() - self.layers.packed.keys())
        config = compressed_tensors.describe(self.published, sorted(ignore))
        groups, head = list(config["config_groups"].values()), self.model.get_output_embeddings()
        heads = {f"{name}.weight" for name, module in self.model.named_modules() if module is head}
        # Given a class, SGLang would build a fused layer packed and skip its dense parts. Given names, it raises.
        by_class = len(groups) == 1 and not self.layers.why_mixed()
        for group in groups:
            layers = set(group["targets"])
            if by_class:  # In servers the output head is no Linear, so it is named all the same.
                layers = {layer for layer in layers if self.own_names.get(f"{layer}.weight") in heads}
            group["targets"] = ["Linear"] * by_class + sorted(self._selectors(layers))
        return config

    def for_transformers(self, export: Export) -> Export:
        """The export with the settings that stock transformers needs. Raises ValueError if none would do."""
        model, config = self.model, export.quantization_config or {}
        if self.stacks and not self.stacks.in_transformers and self.split.keys() != self.state.keys():
            raise ValueError(f"transformers cannot load the packed experts of a {type(model).__name__}")
        stock_rules.check_experts(self.converted, model.dtype)
        if not stock_rules.must_dequantize(model, self.split, list(config["config_groups"].values())):
            return export
        config = {**config, "dequantize": True}
        if (kept := stock_rules.narrowed_weight(model, self.state)) is None:
            return export._replace(quantization_config=config)
        stock_rules.check_experts(self.converted, self.state[kept].dtype)
        dtype = str(model.dtype).removeprefix("torch.")
        note = f"config.json asks for float32, because in {dtype} stock transformers would not keep {kept} in float32"
        return export._replace(
            quantization_config={**config, _OWN_DTYPE: dtype},
            settings={"dtype": "float32"},
            notes=(*export.notes, note),
        )

    def for_servers(self, export: Export, objection: str) -> Export:
        """The export of a model that stock transformers would misread. Raises ValueError unless a server reads it."""
        if not self.model.can_generate() or self.model.config.is_encoder_decoder:
            raise ValueError(objection)
        if reason := export.misread_by_servers or self.layers.why_unloadable() or self.layers.why_no_scheme():
            raise ValueError(f"{objection}; nor can vLLM or SGLang load it, as {reason}")
        note = f"only servers and hf.load can open this checkpoint, as {objection}"
        settings = {"transformers_weights": stock_rules.REFUSAL}
        return export._replace(settings=settings, notes=(*export.notes, note), misread_by_transformers=objection)


def write(model: Any, state: dict[str, Tensor], tokenizer: Any) -> Export:
    """The model as compressed-tensors. Raises ValueError with the reason if no reader would get it right."""
    layout = _Layout(model, state)
    config, untie = layout.quantization_config(), _must_untie(model, state)
    misread = layout.layers.why_misread()
    notes = []
    if misread:
        notes.append(f"this checkpoint is right in transformers but must not be served, as {misread}")
    elif reason := layout.layers.why_unloadable():
        notes.append(f"vLLM and SGLang cannot load this checkpoint, as {reason}")
    elif model.can_generate() and (layer := layout.layers.packed_tower()):
        notes.append(f"servers build some vision and audio encoders dense; for them, skip layers such as {layer}")
    # A model on the meta device has no values, and is only being checked.
    tensors, metadata = ({}, {}) if model.device.type == "meta" else compressed_tensors.flatten(layout.published)
    export = Export(tensors, metadata, config, untie, notes=tuple(notes), misread_by_servers=misread)
    try:
        return layout.for_transformers(export)
    except ValueError as error:
        objection = str(error)
    return layout.for_servers(export, objection)


def restore_config(config: dict[str, Any], quantization_config: dict[str, Any]) -> None:
    """Take out of a config.json the settings that `write` put there for stock transformers."""
    if config.get("transformers_weights") == stock_rules.REFUSAL:
        del config["transformers_weights"]
    if dtype := field(quantization_config, _OWN_DTYPE, str, None):
        config["dtype"] = dtype
