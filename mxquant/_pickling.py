"""The names that pickles hold. Stored files depend on them, so these names and existing arguments never change.

A new pickle names only this module and the documented names, so the code behind them can move. `_STORED` says where
that code is today, and which paths earlier releases wrote for it.
"""

import dataclasses
import importlib.abc
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

# For each class or function: the path that pickles get now, the module that defines it, and its earlier paths.
# All are relative to `mxquant`.
_STORED = {
    "MXConfig": ("config", "config.MXConfig"),
    "Float8Config": ("config", "config.Float8Config"),
    "CustomFormat": ("custom_format",),
    "MXTrainingConfig": ("training.configs", "training.MXTrainingConfig"),
    "NVFP4TrainingConfig": ("training.configs",),
    "comm.CastCodec": ("comm._codecs", "comm._codecs.CastCodec"),
    "comm.Fp8Codec": ("comm._codecs", "comm._codecs.Fp8Codec"),
    "comm.Int8Codec": ("comm._codecs", "comm._codecs.Int8Codec"),
    "comm.MXCodec": ("comm._codecs", "comm._codecs.MXCodec"),
    "comm.QuantizationContext": ("comm._codecs", "comm._codecs.QuantizationContext"),
    "hf.MXCache": ("hf.fusing.packed_cache",),
    "_pickling.new_packed_layer": ("hf.fusing.packed_cache",),
    "_pickling.HookState": ("comm._ddp", "comm._ddp.HookState"),
    "_pickling.quantized_all_reduce_hook": ("comm._ddp", "comm._ddp.quantized_all_reduce_hook"),
    "_pickling.Format": ("formats", "formats.Format"),
    "_pickling.Summary": ("quantize.summary", "quantize.Summary", "quantize.summary.Summary"),
    "_pickling._TrainingSummary": ("training", "training._TrainingSummary"),
    "_pickling._keep_fast_path_off": ("training.layers",),
    "_pickling._new_layer": ("training.layers", "training._new_layer"),
    "_pickling.GPTQSummary": ("accuracy.gptq", "gptq.GPTQSummary", "accuracy.gptq.GPTQSummary"),
    "_pickling.DistillSummary": ("accuracy.distill", "accuracy.distill.DistillSummary"),
    "_pickling.Layer": ("accuracy.report", "_report.Layer", "accuracy.report.Layer"),
    "_pickling.Report": ("accuracy.report", "_report.Report", "accuracy.report.Report"),
    "_pickling.MXQuantizationConfig": ("hf.models.plugin", "_quantizer.Marker", "hf._plugin.Marker"),
    "_pickling.Quantizer": ("hf.models.plugin", "_quantizer.Quantizer", "hf._plugin.Quantizer"),
    "_pickling._PackedFiles": ("hf.models.disk", "hf._disk._PackedFiles"),
    "_pickling.SaveSummary": ("hf.models.saving",),
    "_pickling.QuantizationSummary": ("hf.workflow.quantizing",),
    "_pickling.MergeCost": ("hf.adapters.cost", "hf._adapters.cost.MergeCost"),
    "_pickling.AdaptedWeight": ("hf.adapters.layers", "hf._adapters.layers._Base"),
    "_pickling.refuse_merge": ("hf.adapters.training",),
    "_pickling.PackedBackend": ("hf.adapters.layers", "hf._adapters.layers.PackedBackend"),
    "_pickling.PackedEmbedding": ("hf.adapters.layers", "hf._adapters.layers.PackedEmbedding"),
    "_pickling.PackedLinear": ("hf.adapters.layers", "hf._adapters.layers.PackedLinear"),
    "_pickling.ParamWrapper": ("hf.adapters.layers", "hf._adapters.layers.ParamWrapper"),
    "_pickling.FuseSummary": ("hf.fusing", "hf._fusing.FuseSummary"),
    "_pickling.FusedForward": ("hf.fusing.forward", "hf._fusing.forward.FusedForward"),
    "_pickling.FusedGenerate": ("hf.fusing.generation", "hf._fusing.forward.FusedGenerate"),
    "_pickling._Reduce": ("hf.fusing.methods", "hf._fusing.methods._Reduce"),
    "_pickling._Replicate": ("hf.fusing.methods", "hf._fusing.methods._Replicate"),
    "_pickling._make_with_methods": ("hf.fusing.methods", "hf._fusing.methods._make_with_methods"),
}
_DEFINITIONS = {  # by every path, old or new
    f"mxquant.{path}": f"mxquant.{module}:{current.rpartition('.')[2]}"
    for current, (module, *earlier) in _STORED.items()
    for path in (current, *earlier)
}

_Stored = TypeVar("_Stored")


def picklable(definition: _Stored) -> _Stored:
    """Decorates a class or function of `_STORED`, so that pickles name it by its path there."""
    name = definition.__name__  # type: ignore[attr-defined]
    path = next(path for path in _STORED if path.rpartition(".")[2] == name)
    definition.__module__ = f"mxquant.{path}".rpartition(".")[0]
    if dataclasses.is_dataclass(definition):  # `torch.load(weights_only=True)` matches a class by its path.
        torch.serialization.add_safe_globals([(definition, f"mxquant.{old}") for old in _STORED[path][1:]])  # type: ignore[misc]
    return definition


def __getattr__(name: str, module: str = __name__) -> Any:
    if (definition := _DEFINITIONS.get(f"{module}.{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(definition)


class _RemovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets pickle import a module that no longer exists. The stand-in has only the names that stored files hold."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_named = any(stored.startswith(f"{name}.") for stored in _DEFINITIONS)
        return ModuleSpec(name, self, is_package=True) if is_named else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: __getattr__(name, module.__name__)


sys.meta_path.append(_RemovedModules())  # It comes last, so it never hides a real module.


def rebuild_tensor(
    qdata: Tensor,
    scale: Tensor,
    tensor_scale: Tensor | None,
    format: str,
    length: int,
    dtype: torch.dtype,
    axis: int,
    activations: str | None,
    requires_grad: bool,
    is_parameter: bool,
    stride: tuple[int, ...] | None = None,
    borrows_scale: bool = False,
) -> Tensor:
    from mxquant.tensor import from_fields

    tensor = from_fields(qdata, scale, tensor_scale, format, length, dtype, axis, activations)
    if stride is not None:
        tensor = tensor._apply_fn_to_data(lambda part: part, stride=stride)
    tensor._borrows_scale = borrows_scale
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def rebuild_view(
    source: Any, size: tuple[int, ...], stride: tuple[int, ...], offset: int, requires_grad: bool, is_parameter: bool
) -> Tensor:
    from mxquant.tensor import DecodedView

    view = DecodedView(source, size, stride, offset)
    return torch.nn.Parameter(view, requires_grad) if is_parameter else view.requires_grad_(requires_grad)


def rebuild_label(module: torch.nn.Module | None) -> Any:
    from mxquant.tensor import Label

    return Label(module)


torch.serialization.add_safe_globals([rebuild_tensor, rebuild_view, rebuild_label])
