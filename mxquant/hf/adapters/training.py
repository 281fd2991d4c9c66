"""Adapters over layers in quantization-aware training.

A rounded weight plus an update cannot be packed without loss. So LoRA's update is added to the dense weight first, and
the sum is rounded: the model trains as it will be once it is merged and packed.
"""

from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import transpose
from torch import Tensor, nn

from mxquant._pickling import picklable
from mxquant.training.layers import is_rounded
from mxquant.training.weights import dense_weights


def weight_name(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")


def adapts_rounded(layer: Any) -> bool:
    """Whether this PEFT layer adapts a weight in quantization-aware training."""
    base = layer.get_base_layer()
    return is_rounded(base) and weight_name(layer) in base.mx_axes


class RoundedMerge:
    """A mixin for PEFT's LoRA layers. It changes nothing unless the base is in quantization-aware training."""

    def _is_rounded_with_base(self: Any) -> bool:
        """Of LoRA's variants, we know only DoRA's merge on a linear layer."""
        is_linear = isinstance(self, lora.Linear)
        return adapts_rounded(self) and all(is_linear and self.use_dora.get(name) for name in self.lora_variant)

    def unmerged_names(self: Any) -> list[str]:
        """The adapters whose updates the base layer adds to its weight."""
        if self.disable_adapters or self.merged or not self._is_rounded_with_base():
            return []
        return [name for name in self.active_adapters if name in self.r]

    def adapted(self: Any, name: str, weight: Tensor) -> Tensor:
        """The base layer's weight of this name as a merge would leave it, with gradients."""
        return self._with_updates(weight, self.unmerged_names()) if name == weight_name(self) else weight

    def _with_updates(self: Any, weight: Tensor, adapters: list[str]) -> Tensor:
        merged = weight
        with torch.autocast(weight.device.type, enabled=False):
            for name in adapters:
                update = self.get_delta_weight(name).to(weight.device)
                merged = merged + update
                if name in self.lora_variant:
                    dora = self.lora_magnitude_vector[name]
                    norm = dora.get_weight_norm(weight, transpose(update, self.fan_in_fan_out), scaling=1).detach()
                    merged = merged * transpose((dora.weight / norm).view(-1, 1), self.fan_in_fan_out)
        return merged.to(weight.dtype)

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_rounded_with_base():
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError("a batch cannot mix adapters in quantization-aware training; pick one with set_adapter()")
        if self.disable_adapters and self.merged:
            self.unmerge()
        result = self.base_layer(x, *args, **kwargs)
        for name in self.unmerged_names() if isinstance(self, lora.Linear) else ():
            dropout = self.lora_dropout[name]
            if self.lora_bias[name] or (dropout.training and not isinstance(dropout, nn.Identity)):
                # The weight holds the update already, so this adds only the adapter's bias and its dropout's noise.
                noise = self._cast_input_dtype(dropout(x) - x, self.lora_A[name].weight.dtype)
                result = result + (self.lora_B[name](self.lora_A[name](noise)) * self.scaling[name]).to(result.dtype)
        return result

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not adapts_rounded(self):
            return super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        if not self._is_rounded_with_base():
            refuse_merge()
        with torch.no_grad(), dense_weights():
            weight, count = getattr(self.get_base_layer(), weight_name(self)), len(self.merged_adapters)
            before = weight.clone()
            super().merge(safe_merge, adapter_names)  # type: ignore[misc]
            # PEFT's sum can differ from the trained one in its last bit, and would then round to another value.
            weight.copy_(self._with_updates(before, self.merged_adapters[count:]))
        return None

    def unmerge(self: Any) -> None:
        with dense_weights():
            super().unmerge()  # type: ignore[misc]

    def unload_and_optionally_merge_module(self: Any, merge: bool, safe_merge: bool, adapter_names: Any) -> nn.Module:
        layer = self
        while isinstance(layer, BaseTunerLayer):  # Layers for `target_parameters` are nested.
            if merge:
                layer.merge(safe_merge=safe_merge, adapter_names=adapter_names)
            layer = layer.base_layer
        vars(layer).get("mx_adapters", []).clear()
        return layer


@picklable
def refuse_merge(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "this kind of adapter cannot be merged or unmerged on packed weights, or in quantization-aware training, since "
        "rounding would undo much of it. Use LoRA, or leave the adapter as it is; to merge it into dense weights, call "
        "mxquant.dequantize_(model) on the packed model first"
    )
