"""AMD Quark's MXFP4: `weight` and `weight_scale`, both uint8."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from mxquant.checkpoint.records import errors_in, field
from mxquant.checkpoint.stored import Stored
from mxquant.formats import Format
from mxquant.hf.formats import layers
from mxquant.hf.formats.types import Join

METHOD = "quark"

_MX_ELEMENTS = {"fp4": "fp4_e2m1", "fp6_e2m3": "fp6_e2m3", "fp6_e3m2": "fp6_e3m2", "fp8_e4m3": "fp8_e4m3"}
_FP8_SCALES = {("per_tensor", None): "tensor", ("per_channel", 0): "row"}
_RUN_TIME_ALGORITHMS = ("rotation", "quarot", "svdquant")  # The others only choose the weights.
_KNOWN = "of its formats mxquant reads MXFP4, alone or mixed with FP8"


class _Scheme(NamedTuple):
    weights: Format | None
    activations: Format | None = None


def _mx_format(spec: Any) -> Format | None:
    """The format of one of Quark's QTensorConfigs, if that is an MX one."""
    if not isinstance(spec, dict) or str(spec.get("dtype")) not in _MX_ELEMENTS:
        return None
    layout = [spec.get(key) for key in ("qscheme", "group_size", "scale_format")]
    if layout != ["per_group", 32, "e8m0"] or spec.get("ch_axis") not in (-1, 1):
        return None
    rule = "floor" if spec.get("scale_calculation_mode") == "floor" else "even"
    return Format(_MX_ELEMENTS[spec["dtype"]], 32, "e8m0", rule)


def _weight_format(spec: Any) -> Format:
    if (format := _mx_format(spec)) and format.elem_dtype == "fp4_e2m1":
        return format
    stages = spec if isinstance(spec, list) else [spec]  # NVFP4, for one, quantizes its scales in a second stage.
    kinds = [(field(stage, "dtype", str), field(stage, "qscheme", str, None)) for stage in stages]
    if len(kinds) == 1 and kinds[0][0] == "fp8_e4m3":
        axis = None if kinds[0][1] == "per_tensor" else field(stages[0], "ch_axis", int, None)
        if scales := _FP8_SCALES.get((kinds[0][1], axis)):
            return Format("fp8_e4m3", 32, scales, "nearest")
    given = " under ".join(f"{dtype} ({scheme})" for dtype, scheme in kinds)
    raise ValueError(f"the weights are Quark's {given}; {_KNOWN}")


def _scheme(record: Any) -> _Scheme:
    if field(record, "bias", dict, None):
        raise ValueError("Quark has quantized the biases, which mxquant cannot read")
    weights = _weight_format(record["weight"]) if record.get("weight") else None
    inputs, activations = record.get("input_tensors"), None
    if weights and not weights.row_scaled and _mx_format(inputs) and inputs.get("is_dynamic"):
        activations = _mx_format(inputs)
    if (inputs and activations is None) or record.get("output_tensors"):
        layers.warn_of_activations()
    return _Scheme(weights, activations)


def reader(config: dict[str, Any]) -> Join:
    """Check a quantization_config, and return the function that joins its weights."""
    if (storage := field(field(config, "export", dict, {}), "weight_format", str, None)) == "fake_quantized":
        raise ValueError(f"Quark saved the weights {storage}, not packed; export them as real_quantized")
    algorithms = config.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if (name := field(algorithm, "name", str, "")) in _RUN_TIME_ALGORITHMS:
            raise ValueError(f"Quark's {name} may transform the layers' inputs, which mxquant cannot do")
    # A layer takes the first scheme whose pattern fits its name.
    default = field(config, "layer_type_quant_config", dict, {}).get("Linear")
    records = field(config, "layer_quant_config", dict, {})
    schemes: dict[str, _Scheme] = {}
    for pattern, record in [*records.items(), ("*", default or field(config, "global_quant_config", dict))]:
        with errors_in(f"for layers {pattern}"):
            schemes.setdefault(pattern, _scheme(record))
    if all(scheme.weights is None or scheme.weights.row_scaled for scheme in schemes.values()):
        kind = "FP8" if any(scheme.weights for scheme in schemes.values()) else "unquantized"
        raise ValueError(f"the weights of this Quark checkpoint are {kind}; {_KNOWN}")
    if config.get("kv_cache_quant_config"):
        layers.warn_of_kv_cache()
    return functools.partial(_join, schemes=schemes)


def _join(tensors: dict[str, Stored], metadata: Mapping[str, str], schemes: dict[str, _Scheme]) -> None:
    layers.drop_static_scales(tensors)
    modules = {name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")}
    for module in sorted(modules):
        format, activations = next(schemes[pattern] for pattern in schemes if fnmatch.fnmatchcase(module, pattern))
        if format is None:
            raise ValueError(f"{module} has scales, but config.json gives its weight no format")
        name = f"{module}.weight"
        tensors[name] = layers.take_packed(tensors, name, f"{name}_scale", format, activations=activations)
    layers.refuse_unknown_parts(tensors, modules)
