"""Recognising a quantized checkpoint by its quantization_config, or by its tensors' names if it has none."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.names import destinations

# Files that declare the quantization in config.json's place: the method, and a key that such a file has. The key
# matters because dense models come with files of these names too, which describe an ONNX copy.
_DECLARING_FILES = {
    "hf_quant_config.json": ("modelopt", None),
    "quantize_config.json": ("gptq", "bits"),
    "quant_config.json": ("awq", "w_bit"),
}

# Keys that identify the method of a quantization_config without a `quant_method`.
_METHOD_OF_KEY = {
    "quant_algo": "modelopt",
    "producer": "modelopt",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "desc_act": "gptq",
}

# What follows a layer's name in the tensors that each kind of quantizer adds, the more specific ones first.
_TENSOR_SUFFIXES = {
    "GPTQ": r"\.g_idx",
    "AWQ or GPTQ": r"\.(qweight|qzeros)",
    "bitsandbytes": r"\.(SCB|weight\.(absmax|quant_map|quant_state\..+))",
    "ModelOpt NVFP4": r"[._]weight_scale_2",
    "compressed-tensors": r"\.weight_packed",
    "gpt-oss MXFP4": r"_blocks",
    "MLX affine": r"\.biases",
    "MLX": r"\.scales",
    "HQQ": r"\.W_q",
    "quanto": r"\.weight\._data",
    "torchao": r"\._weight_qdata",
    "EXL2": r"\.q_weight",
    "EXL3": r"\.trellis",
    "AQLM": r"\.codebooks",
}
_SCALE_NAMES = r"[._](weight_scale|weight_scale_inv|scale_weight|pre_quant_scale)"


def pop_declaration(
    config: dict[str, Any], file: Path, find: Callable[[str], Path | None]
) -> tuple[dict[str, Any], Path]:
    """A checkpoint's quantization_config, which is empty if it declares none, and the file that held it.

    `config` is the content of config.json, `file`, and loses its keys about quantization.
    """
    found: dict[str, Any] = {}
    with errors_in(file):
        for level in config, field(config, "text_config", dict, {}):  # Multimodal models may keep it in there.
            for key in "quantization_config", "compression_config":
                found = found or field(level, key, dict, {})
                level.pop(key, None)
    # MLX has a key of its own, and may have left the quantization_config of the model that it converted.
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        return {**config.pop("quantization"), "quant_method": "mlx", "model_type": config.get("model_type")}, file
    if found:
        with errors_in(file):
            return _with_method(found, None), file
    for name, (method, required_key) in _DECLARING_FILES.items():
        if (beside := find(name)) is not None:
            with errors_in(beside):
                record = parse_json(beside.read_bytes())
                if required_key is None or required_key in record:
                    return _with_method(record, method), beside
    return {}, file


def _with_method(record: dict[str, Any], default: str | None) -> dict[str, Any]:
    method = record.get("quant_method") or next((m for key, m in _METHOD_OF_KEY.items() if key in record), default)
    method = field(record if method is None else {"quant_method": method}, "quant_method", str)
    return {**record, "quant_method": "modelopt" if method.startswith("modelopt_") else method}  # as in modelopt_fp4


def refuse_undecoded(tensors: Mapping[str, Stored], model: Any, conversions: list[Any]) -> None:
    """Raise if codes would be loaded as a weight's values, or if a weight's scales would be dropped."""
    state, placed = model.state_dict(keep_vars=True), destinations(tensors, model, conversions)
    unused = [name for name, (target, _) in placed.items() if target not in state]

    def refuse(name: str, sign: str) -> None:
        raise ValueError(
            f"{tensors[name].file}: {name} {sign}, but config.json does not say how to decode it. If the checkpoint "
            "has lost its quantization_config, restore that; or else start from the unquantized model"
        )

    def part_of_a_layer(suffix: str) -> str | None:
        layers = {match[1]: name for name in unused if (match := re.fullmatch(f"(.+){suffix}", name))}
        weights = {f"{layer}{leaf}": name for layer, name in layers.items() for leaf in ("", ".weight")}
        found = destinations(weights, model, conversions) if weights else {}
        return next((weights[weight] for weight, (target, _) in found.items() if target in state), None)

    for kind, suffix in _TENSOR_SUFFIXES.items():
        if name := part_of_a_layer(suffix):
            refuse(name, f"is part of a quantized weight ({kind})")
    for name, (target, _) in placed.items():
        dtype = tensors[name].dtype
        if target in state and state[target].is_floating_point() and _holds_codes(dtype, state[target]):
            refuse(name, f"is {dtype}{' (FP8)' if dtype.is_floating_point else ''}")
    if name := part_of_a_layer(_SCALE_NAMES):
        refuse(name, "is the scale of a quantized weight")


def _holds_codes(dtype: torch.dtype, target: torch.Tensor) -> bool:
    """Old checkpoints may hold a float buffer, such as a mask, as integers. No weight is stored so."""
    if isinstance(target, torch.nn.Parameter) and target.dim() > 1 and not dtype.is_floating_point:
        return True
    return dtype.itemsize == 1 and dtype != torch.bool
