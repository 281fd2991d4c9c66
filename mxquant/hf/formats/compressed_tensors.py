"""The compressed-tensors layout, read and written without that package."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored, take
from mxquant.formats import DENSE_DTYPES, SMALLEST_TENSOR_SCALE, Format, format_title, same_encoding
from mxquant.hf.formats import layers, transforms
from mxquant.hf.formats.types import Join
from mxquant.tensor import MXTensor, wrap

METHOD = "compressed-tensors"

# The metadata key for what this layout cannot store: a weight's scale rounding, if it is unusual, and an NVFP4 tensor
# scale before it was inverted. Other readers ignore it; with it, hf.load restores the very tensor that was saved.
_ORIGIN = "mxquant.origin"
_INPUT_SCALE = "input_global_scale"  # of NVFP4 activations; it divides, as the weights' tensor scale does
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(?:(down_proj|w2)|\w+)")


class _Scheme(NamedTuple):
    layout: str  # compressed-tensors' "format"
    format: Format
    strategy: str
    scale_dtype: torch.dtype | None = None  # None is any float

    @property
    def payload(self) -> str:
        return "weight" if self.format.element.bits == 8 else "weight_packed"

    def takes(self, activations: "_Scheme") -> bool:
        """Whether these weights go with such activations."""
        return activations.format.scale_type == self.format.scale_type

    def arguments(self, activations: bool = False) -> dict[str, Any]:
        """compressed-tensors' QuantizationArgs."""
        return {
            "num_bits": self.format.element.bits,
            "type": "float",
            "symmetric": True,
            # "local" finds the block scales on each call, under a stored tensor scale.
            "dynamic": "local" if activations and self.strategy == "tensor_group" else activations,
            "strategy": "token" if activations and self.strategy == "channel" else self.strategy,
            "group_size": None if self.format.row_scaled else self.format.block_size,
            "scale_dtype": self.scale_dtype and str(self.scale_dtype),
        }

    def describes(self, arguments: dict[str, Any], activations: bool = False) -> bool:
        wanted = self.arguments(activations)
        size = arguments.get("group_size")
        given = {"symmetric": True, "dynamic": False, **arguments, "group_size": None if size == -1 else size}
        if not given.get("strategy"):
            given["strategy"] = {None: "tensor", -1: "channel"}.get(size if isinstance(size, int) else None, "group")
        # Early writers left out scale_dtype. Only at 8 bits does that mean something else: float scales.
        if not given.get("scale_dtype") and self.format.element.bits < 8:
            del wanted["scale_dtype"]
        return all(given.get(key) == value for key, value in wanted.items() if value or key != "scale_dtype")


Schemes = tuple[_Scheme, _Scheme | None]  # of a weight, and of its activations

_SCHEMES = (
    _Scheme("mxfp4-pack-quantized", layers.MXFP4, "group", torch.uint8),
    _Scheme("mxfp6-pack-quantized", Format("fp6_e2m3", 32, "e8m0", "even"), "group", torch.uint8),
    _Scheme("mxfp8-quantized", Format("fp8_e4m3", 32, "e8m0", "even"), "group", torch.uint8),
    _Scheme(
        "nvfp4-pack-quantized",
        Format("fp4_e2m1", 16, "e4m3", "nearest", reciprocal=True),
        "tensor_group",
        torch.float8_e4m3fn,
    ),
    _Scheme("float-quantized", Format("fp8_e4m3", 32, "row", "nearest"), "channel"),
    _Scheme("float-quantized", Format("fp8_e4m3", 32, "tensor", "nearest"), "tensor"),
)
_KNOWN = "MXFP4, MXFP6, MXFP8, NVFP4, and FP8 with a scale for each channel or tensor"
_LAYOUTS = {scheme.layout for scheme in _SCHEMES} | {"naive-quantized", "mixed-precision"}


class _Group(NamedTuple):
    targets: list[str]
    weights: _Scheme
    activations: Format | None

    def match_rank(self, module: str) -> int:
        """3 if a target is the module's name, 2 if a pattern matches that, 1 if one may be its class, and else 0."""
        if module in self.targets:
            return 3
        if any(re.match(target[3:], module) for target in self.targets if target.startswith("re:")):
            return 2
        return any("." not in target and not target.startswith("re:") for target in self.targets)


def _group(record: Any, layout: str) -> _Group:
    targets, arguments = field(record, "targets", list), field(record, "weights", dict)
    layout = field(record, "format", str, layout)
    weights = next((scheme for scheme in _SCHEMES if scheme.describes(arguments)), None)
    if weights is None or layout not in _LAYOUTS or arguments.get("actorder") in ("group", "dynamic", True):
        given = {key: value for key, value in arguments.items() if value is not None and "observer" not in key}
        raise ValueError(f"unknown scheme {layout!r} with weights {given}; mxquant reads {_KNOWN}")
    for target in targets:
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except (AttributeError, re.error):
            raise ValueError(f"the target {target!r} is neither a name nor a valid pattern") from None
    inputs = field(record, "input_activations", dict, {})
    activations = next((s.format for s in _SCHEMES if weights.takes(s) and s.describes(inputs, True)), None)
    if (inputs and activations is None) or record.get("output_activations"):
        layers.warn_of_activations()
    return _Group(targets, weights, activations)


def reader(config: dict[str, Any]) -> Join:
    """Check a quantization_config, and return the function that joins its weights."""
    config = field(config, "quantization_config", dict, config)
    if (status := field(config, "quantization_status", str, "compressed")) not in ("compressed", "frozen"):
        raise ValueError(f"quantization_status is {status!r}, so the weights are not packed")
    if field(config, "sparsity_config", dict, {}).get("format", "dense") != "dense":
        raise ValueError("mxquant cannot read weights that compressed-tensors has stored sparse")
    rotated = transforms.read(config)
    if config.get("kv_cache_scheme"):
        layers.warn_of_kv_cache()
    groups = []
    for name, record in field(config, "config_groups", dict).items():
        with errors_in(name):
            groups.append(_group(record, field(config, "format", str, "mixed-precision")))
    if not groups:
        raise ValueError("'config_groups' is empty")
    return functools.partial(_join, groups=groups, rotated=rotated)


def _input_scales(tensors: dict[str, Stored]) -> dict[str, float]:
    """Each layer's fixed tensor scale for its inputs. Experts that become one stack all get the largest of theirs."""
    scales, largest = {}, dict[Any, float]()
    for name in [name for name in tensors if name.endswith(f".{_INPUT_SCALE}")]:
        divisor = take({name: tensors[name]}, name, DENSE_DTYPES, (), (1,)).read().float()
        if SMALLEST_TENSOR_SCALE <= (scale := float(divisor.reciprocal())) < math.inf:
            module = name.rpartition(".")[0]
            stack = scales[module] = (match[1], bool(match[2])) if (match := _EXPERT.fullmatch(module)) else module
            largest[stack] = max(scale, largest.get(stack, 0.0))
    return {module: largest[stack] for module, stack in scales.items()}


def _formats(
    module: str, group: _Group, input_scale: float | None, rotation: int | None
) -> tuple[Format, Format | None]:
    """The formats of a layer's weight and activations."""
    format, activations = group.weights.format, group.activations
    if rotation is not None and (format.row_scaled or rotation != format.block_size):
        raise ValueError(f"{module} is rotated in runs of {rotation}, which are not the blocks of its format")
    if activations is not None:
        if activations.scale_type == "e4m3" and input_scale is None:
            raise ValueError(f"the tensor {module}.{_INPUT_SCALE} is missing, or is not a positive number")
        fixed = input_scale if activations.scale_type == "e4m3" else None
        activations = dataclasses.replace(activations, reciprocal=False, hadamard=bool(rotation), fixed_scale=fixed)
    return dataclasses.replace(format, hadamard=bool(rotation)), activations


def _packed(
    tensors: dict[str, Stored], module: str, payload: str, format: Format, activations: Format | None, origin: Any
) -> Stored:
    format = dataclasses.replace(format, scale_rounding=field(origin, "scale_rounding", str, format.scale_rounding))
    stored = layers.take_packed(
        tensors,
        f"{module}.{payload}",
        f"{module}.weight_scale",
        format,
        tensor_scale_name=f"{module}.weight_global_scale" if format.reciprocal else None,
        activations=activations,
    )
    if (text := field(origin, "tensor_scale", str, None)) is None:
        return stored
    factor = float.fromhex(text)

    def read() -> Tensor:
        packed = cast(MXTensor, stored.read()).packed
        divisor = packed.tensor_scale
        if divisor is not None and torch.equal((original := divisor.new_tensor(factor)).reciprocal(), divisor):
            packed = packed._replace(tensor_scale=original, format=dataclasses.replace(format, reciprocal=False))
        return wrap(packed, stored.dtype, -1, activations)

    return dataclasses.replace(stored, read=read)


def _join(
    tensors: dict[str, Stored], metadata: Mapping[str, str], groups: list[_Group], rotated: Mapping[str, int]
) -> set[str]:
    """Join the parts of each packed weight in `tensors`, and return the names of the input scales that they apply."""
    with errors_in("in the metadata"):
        origins = parse_json(metadata.get(_ORIGIN, "{}"))
    input_scales, applied = _input_scales(tensors), set()
    layers.drop_static_scales(tensors)
    packed_parts = [key for key in tensors if key.endswith((".weight_packed", ".weight_scale"))]
    packed_parts += [key for key, stored in tensors.items() if key.endswith(".weight") and stored.dtype.itemsize == 1]
    for module in sorted({key.rpartition(".")[0] for key in packed_parts}):
        # A target such as "Linear" cannot be matched without the model, so each group is tried on the tensors.
        errors = []
        for group in sorted(groups, key=lambda group: -group.match_rank(module)):
            keys = [f"{module}.weight{suffix}" for suffix in ("", "_packed", "_scale", "_global_scale")]
            parts = {key: tensors[key] for key in keys if key in tensors}
            try:
                format, activations = _formats(module, group, input_scales.get(module), rotated.get(module))
                origin = field(origins, module, dict, {})
                packed = _packed(parts, module, group.weights.payload, format, activations, origin)
                if parts:
                    raise ValueError(f"{group.weights.layout} has no tensor {next(iter(parts))}")
            except ValueError as error:
                errors.append(error)
                continue
            for key in *keys, f"{module}.weight_shape":
                tensors.pop(key, None)
            tensors[f"{module}.weight"] = packed
            if activations and activations.fixed_scale:
                applied.add(f"{module}.{_INPUT_SCALE}")
            break
        else:
            raise errors[0]
    for module in rotated:
        if (stored := tensors.get(f"{module}.weight")) is not None and stored.format is None:
            raise ValueError(f"mxquant cannot read {module}, which compressed-tensors has rotated and left dense")
    return applied


def schemes_of(name: str, tensor: MXTensor) -> Schemes:
    """Raises ValueError if the layout has no scheme for this weight. No values are read."""
    format = dataclasses.replace(tensor.format, rowwise=False, hadamard=False)
    weights = next((scheme for scheme in _SCHEMES if same_encoding(scheme.format, format)), None)
    if weights is None:
        raise ValueError(f"it does not support {format_title(format)}, the format of {name}")
    if tensor.dim() != 2 or tensor.axis != 1 or not name.endswith(".weight"):
        raise ValueError(f"that format packs only nn.Linear layers, and {name} is not one")
    if tensor.shape[1] % format.block_size and not format.row_scaled:
        within_block = re.split(r"\.\d+\.", name.removesuffix(".weight"))[-1]
        raise ValueError(
            f"it needs whole blocks, and {name} has rows of {tensor.shape[1]}; "
            f"pass skip={within_block!r} to leave such layers dense"
        )
    if tensor.activations is None:
        return weights, None
    plain = dataclasses.replace(tensor.activations, hadamard=False, fixed_scale=None)
    for activations in _SCHEMES:
        if weights.takes(activations) and dataclasses.replace(activations.format, reciprocal=False) == plain:
            return weights, activations
    raise ValueError(
        f"it does not support {format_title(tensor.activations)} activations with {format_title(format)} weights, "
        f"which {name} has; leave out activation_dtype="
    )


def _parts(name: str, tensor: MXTensor) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A weight's stored tensors, keyed by the last part of their names, and its entry under _ORIGIN."""
    scheme, _ = schemes_of(name, tensor)
    qdata, scale, tensor_scale, format, length = tensor.packed.as_tensorwise()
    if format.rowwise:
        raise ValueError(f"it has one tensor scale for each matrix, and the rows of {name} have several")
    if format.scale_type == "e8m0" and (scale == 255).any():
        raise ValueError(f"it cannot store a NaN or an Inf, and {name} has one")
    origin = {} if format.scale_rounding == scheme.format.scale_rounding else {"scale_rounding": format.scale_rounding}
    if format.element.bits == 8:
        qdata = qdata[:, :length].view(torch.float8_e4m3fn)
    if scheme.strategy == "tensor":
        if not (scale == scale[:1]).all():
            raise ValueError(f"it has one scale for the whole tensor, and some rows of {name} are not finite")
        scale = scale[0]
    parts = {scheme.payload: qdata, "weight_scale": scale.view(scheme.scale_dtype or scale.dtype)}
    if tensor_scale is not None:
        # On the CPU, so that the reader's check of this reciprocal repeats it exactly.
        divisor = tensor_scale if format.reciprocal else tensor_scale.cpu().reciprocal()
        parts["weight_global_scale"] = divisor.reshape(1)
        if not format.reciprocal:
            origin["tensor_scale"] = float(tensor_scale).hex()
    if tensor.activations is not None and tensor.activations.scale_type == "e4m3":
        if tensor.activations.fixed_scale is None:
            raise ValueError(
                f"it needs a calibrated scale for NVFP4 activations, and {name} has none; quantize with gptq_, on "
                "batches that reach every layer"
            )
        parts[_INPUT_SCALE] = torch.tensor([tensor.activations.fixed_scale], dtype=torch.float32).reciprocal()
    return parts, origin


def flatten(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a checkpoint. A ValueError says why the layout cannot store a weight."""
    tensors = {name: tensor for name, tensor in state.items() if not isinstance(tensor, MXTensor)}
    origins = {}
    for name, tensor in state.items():
        if isinstance(tensor, MXTensor):
            module = name.removesuffix(".weight")
            parts, origin = _parts(name, tensor)
            tensors |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
            if origin:
                origins[module] = origin
    return tensors, {_ORIGIN: json.dumps(origins, sort_keys=True)} if origins else {}


def describe(targets: Mapping[Schemes, list[str]], ignore: list[str], is_mixed: bool) -> dict[str, Any]:
    """The quantization_config, given each pair of schemes' `targets`. If `is_mixed`, only its groups name a layout."""
    groups = {
        f"group_{index}": {
            "targets": targets[weights, activations],
            "format": "naive-quantized" if weights.format.row_scaled and not activations else weights.layout,
            "weights": weights.arguments(),
            "input_activations": activations and activations.arguments(activations=True),
        }
        for index, (weights, activations) in enumerate(targets)
    }
    layouts = {str(group["format"]) for group in groups.values()}
    return {
        "quant_method": METHOD,
        "format": layouts.pop() if len(layouts) == 1 and not is_mixed else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
    }
