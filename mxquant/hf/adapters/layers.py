"""PEFT's own LoRA layers, with a merge that works on a packed weight, and the hook that puts them in a model.

A merge keeps each weight's format, and unmerging brings the old values back. An adapter that holds a NaN or an Inf
raises at the first such layer, and the layers before it stay merged.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.torchao import TorchaoLoraLinear
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, save_and_load
from peft.utils.quantization_utils import TorchaoBackend
from peft.utils.save_and_load import has_valid_embedding_base_layer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mxquant._layers import CONVOLUTIONS
from mxquant._pickling import picklable
from mxquant._torch_private import parameter_tables
from mxquant.hf.adapters import rounding
from mxquant.hf.adapters.cost import MergeCost
from mxquant.hf.adapters.training import RoundedMerge, adapts_rounded, refuse_merge, weight_name
from mxquant.quantize import dequantize_
from mxquant.quantize.siblings import sibling_groups
from mxquant.quantize.swapping import has_packed_weights
from mxquant.tensor import MXTensor
from mxquant.training.layers import has_rounded

_costs: weakref.WeakKeyDictionary[nn.Module, MergeCost] = weakref.WeakKeyDictionary()  # one for each model


@picklable
class AdaptedWeight:
    """The weight that a PEFT layer adapts."""

    def __init__(self, layer: Any, siblings: list[Any]) -> None:
        self.module, self.name = layer.get_base_layer(), weight_name(layer)
        self.siblings = siblings  # the layers that may share its NVFP4 tensor scale
        self.cost = _costs.get(self.module) or MergeCost()
        self.cost.layers += 1

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.name)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        setattr(self.module, self.name, _frozen(value))

    @contextlib.contextmanager
    def dense(self) -> Iterator[Tensor]:
        """Within the block the layer holds a float32 copy of its weight, and afterwards the packed one again."""
        packed = self.weight
        if packed.is_meta:
            raise RuntimeError("an offloaded weight cannot be merged into; merge or fuse adapters before offloading")
        self.weight = packed.dequantize(torch.float32)
        try:
            yield self.weight
        finally:
            self.weight = packed

    def round_to(self, target: Tensor) -> None:
        """Give the layer a new packed weight near `target`. A layer that was tied to it keeps the old weight."""
        old, target = self.weight, target.detach().float()
        values = old.dequantize(torch.float32)
        if torch.equal(target, values):
            return
        if not target.isfinite().all():
            raise ValueError("the merged weight has NaN or Inf, so the adapter is broken; this layer is unchanged")
        new = rounding.updated(old, target)
        for sibling in self.siblings:
            if rounding.shares_tensor_scale(sibling.weight, old):
                sibling.weight = _frozen(rounding.with_tensor_scale_of(sibling.weight, new))
        self.weight = new
        self.cost.add(values, target - values, new.dequantize(torch.float32).sub_(values))


def _frozen(value: Tensor) -> Any:
    return value if isinstance(value, nn.Parameter) else nn.Parameter(value, requires_grad=False)


def _initialize(layer: Any, update_layer: Callable[..., None], /, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Run PEFT's `update_layer`, which makes an adapter, on a dense copy of a packed weight. Refuse if it changes that.

    PiSSA, OLoRA and others subtract the new adapter from the base, and packing the rest would round it a second time.
    """
    vars(layer).pop("update_layer", None)
    module, name = layer.get_base_layer(), weight_name(layer)
    packed = getattr(module, name, None)
    if not isinstance(packed, MXTensor) or packed.is_meta:
        return update_layer(adapter_name, *args, **kwargs)
    # Not setattr: with `low_cpu_mem_usage`, PEFT moves each parameter that is registered now to the meta device.
    parameters = next(parameter_tables([module]))
    parameters[name] = _frozen(packed.dequantize())
    try:
        update_layer(adapter_name, *args, **kwargs)
        is_rewritten = not torch.allclose(getattr(module, name), packed.dequantize(), 0, 0, equal_nan=True)
    finally:
        parameters[name] = packed
    if is_rewritten:
        layer.delete_adapter(adapter_name)
        raise TypeError(
            "this adapter's initialization rewrites the base weights, which are packed and would be rounded again. Use "
            "the default one, or add the adapter to the dense model (see dequantize_) and call quantize_ afterwards"
        )
    return None


class _PackedMerge(RoundedMerge):
    """Runs PEFT's dense merge on a copy of the weight, so that DoRA and the other variants mean what they do there."""

    merged_adapters: list[str]
    packed_base: AdaptedWeight
    # The weight from before the merge, since subtracting the adapters would add a second rounding error. The list keeps
    # nn.Module from registering it as a parameter.
    unmerged: list[MXTensor]

    def update_layer(self: Any, *args: Any, **kwargs: Any) -> None:
        _initialize(self, super().update_layer, *args, **kwargs)  # type: ignore[misc]

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base, merged = self.packed_base, list(self.merged_adapters)
        old = base.weight
        if not isinstance(old, MXTensor):  # It was dequantized, or DoRA is replaying earlier merges on the copy.
            return super().merge(safe_merge, adapter_names)
        try:
            with torch.no_grad(), base.dense() as target:
                super().merge(safe_merge, adapter_names)
            base.round_to(target)
        except BaseException:
            self.merged_adapters[:] = merged
            raise
        if self.merged_adapters and not merged:
            self.unmerged = [old]
        return base.cost.layer_done()

    def unmerge(self: Any) -> None:
        base = self.packed_base
        if not isinstance(base.weight, MXTensor) or not self.merged_adapters:
            return super().unmerge()
        with torch.no_grad(), base.dense() as target:
            super().unmerge()
        saved, self.unmerged, now = self.unmerged, [], base.weight
        if not saved or saved[0].format != now.format:  # The weight was quantized after the merge.
            return base.round_to(target)
        old = saved[0].to(now.device, now.dtype)
        base.weight = rounding.with_tensor_scale_of(old, now) if base.siblings else old
        return None


@picklable
class PackedLinear(_PackedMerge, lora.Linear):
    """LoRA on a packed nn.Linear or Conv1D."""


@picklable
class PackedEmbedding(_PackedMerge, lora.Embedding):
    """LoRA on a packed nn.Embedding."""


@picklable
class ParamWrapper(_PackedMerge, lora.ParamWrapper):
    """LoRA on packed experts, or on another of the `target_parameters`. PEFT knows this class by its name."""


_SUBSTITUTES = {
    TorchaoLoraLinear: PackedLinear,
    lora.Linear: PackedLinear,
    lora.Embedding: PackedEmbedding,
    lora.ParamWrapper: ParamWrapper,
}


@picklable
class PackedBackend(TorchaoBackend):
    """How the methods that take a `quantization_backend`, such as OFT and VeRA, read and write a packed weight."""

    backend_name = "mxquant"

    def __init__(self, base: AdaptedWeight) -> None:
        self.base = base

    def set_base_weight(self, peft_layer: Any, weight_data: Tensor) -> None:
        weight = self.base.weight
        if not isinstance(weight, MXTensor):
            weight.data = weight_data.to(weight.dtype)
            return
        # PEFT started from values that were rounded to the model's dtype.
        self.base.round_to(weight_data.float() - weight.dequantize() + weight.dequantize(torch.float32))
        self.base.cost.layer_done()


# PEFT stores the base weight of an adapted head or embedding with the adapter, in case it was resized. A packed weight
# was not, since resizing makes it dense, and safetensors cannot hold it.
save_and_load.has_valid_embedding_base_layer = lambda layer: (
    has_valid_embedding_base_layer(layer) and not _adapts_packed(layer)
)


def on_registration(parent: Any, name: str, child: Any) -> nn.Module | None:
    """Called when PEFT takes a model, or wraps a layer, whose weights are packed or in quantization-aware training."""
    if isinstance(parent, BaseTuner):
        _share_cost(child)
    elif isinstance(child, ModulesToSaveWrapper):
        dequantize_(child.modules_to_save)  # These copies are trained in full.
    elif isinstance(child, BaseTunerLayer):
        vars(child).pop("update_layer", None)
        if type(child) in _SUBSTITUTES and (_adapts_packed(child) or adapts_rounded(child)):
            child = _substitute(child, _siblings(parent, name))
        elif type(child.quantization_backend) is TorchaoBackend:
            child.quantization_backend = PackedBackend(AdaptedWeight(child, _siblings(parent, name)))
        _update_merge(child)
    if name == "base_layer" and name not in dict(parent.named_children()) and hasattr(parent, "update_layer"):
        # PEFT is constructing `parent`, and makes its first adapter before we can substitute our class.
        vars(parent)["update_layer"] = functools.partial(_initialize, parent, parent.update_layer)
    return child


def on_change(model: nn.Module) -> None:
    """Called when weights were packed or unpacked inside layers that PEFT had wrapped already."""
    _share_cost(model)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, _PackedMerge) and not _adapts_packed(child):
                child.unmerged = []
                _update_merge(child)
            elif isinstance(child, TorchaoLoraLinear) and type(child.weight) is nn.Parameter:  # from a stored model
                setattr(parent, name, _substitute(child, []))
            elif isinstance(child, BaseTunerLayer):
                setattr(parent, name, child)  # which calls on_registration if the weight is packed or rounded
                _update_merge(getattr(parent, name))


def _update_merge(layer: Any) -> None:
    """Link our layer to a base in quantization-aware training. Have PEFT's refuse a merge that would round badly."""
    base = layer.get_base_layer()
    if isinstance(layer, _PackedMerge):
        if adapts_rounded(layer) and layer not in base.mx_adapters:
            base.mx_adapters.append(layer)
        return
    has_our_backend = isinstance(layer.quantization_backend, PackedBackend)
    would_round = has_rounded(base) or (has_packed_weights(base) and not has_our_backend)
    is_refused = would_round and not type(layer).__module__.startswith("peft.tuners.beft")  # BEFT merges only a bias.
    for method in "merge", "unmerge":
        if is_refused and (method == "merge" or layer.merged):
            setattr(layer, method, refuse_merge)
        elif vars(layer).get(method) is refuse_merge:
            delattr(layer, method)


def _share_cost(model: nn.Module) -> None:
    _costs.update(dict.fromkeys(model.modules(), MergeCost()))


def _adapts_packed(layer: Any) -> bool:
    return isinstance(getattr(layer.get_base_layer(), weight_name(layer)), MXTensor)


def _siblings(parent: nn.Module, name: str) -> list[nn.Module]:
    layers = {f"{key}.weight": getattr(child, "base_layer", child) for key, child in parent.named_children()}
    own = f"{name}.weight"
    group = next((group for group in sibling_groups(layers, parent) if own in group), [])
    return [layers[key] for key in group if key != own and isinstance(layers[key], nn.Linear)]


def _substitute(layer: Any, siblings: list[nn.Module]) -> nn.Module:
    """An instance of our subclass. It shares the layer's `__dict__`, since PEFT goes on using the original object."""
    module = layer.get_base_layer()
    if isinstance(module, nn.Embedding) and not isinstance(layer, lora.Embedding):
        raise TypeError(
            "PEFT takes a packed embedding for a linear layer. Leave it out of target_modules, or first call "
            "config._register_custom_module({torch.nn.Embedding: peft.tuners.lora.Embedding})"
        )
    if isinstance(module, CONVOLUTIONS):
        raise TypeError(
            "PEFT takes a packed convolution for a linear layer. Leave it out of target_modules, or keep it dense"
        )
    if isinstance(layer, TorchaoLoraLinear):  # PEFT corrects this setting only for dense layers.
        transposed = isinstance(module, Conv1D)
        if layer.fan_in_fan_out != transposed and any(layer.use_dora.values()):
            raise ValueError(f"DoRA on a packed {type(module).__name__} needs LoraConfig(fan_in_fan_out={transposed})")
        layer.fan_in_fan_out = layer.is_target_conv_1d_layer = transposed
    substitute: Any = object.__new__(_SUBSTITUTES[type(layer)])
    substitute.__dict__ = vars(layer)
    substitute.packed_base, substitute.unmerged = AdaptedWeight(layer, siblings), []
    return substitute
