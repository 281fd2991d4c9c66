"""Building the class and the configs that `from_pretrained` takes. Remote code runs only if the user trusts it."""

import dataclasses
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from mxquant._messages import listing
from mxquant.checkpoint.records import any_error_in, field
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location

_FALLBACKS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_MAPPING,
)


def _match_number_types(record: dict[str, Any], config_class: Any = None) -> None:
    """JSON has one kind of number, and some tools write 64 as 64.0 or 1.0 as 1. transformers' configs take one only."""
    if (model_type := str(record.get("model_type"))) in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
    for key, value in record.items():
        if isinstance(value, dict):
            _match_number_types(value, getattr(config_class, "sub_configs", {}).get(key))
    for declared in dataclasses.fields(config_class) if dataclasses.is_dataclass(config_class) else ():
        if declared.name in record:
            kinds = set(re.findall(r"\b(?:int|float)\b", str(declared.type)))
            record[declared.name] = _as_kind(record[declared.name], kinds)


def _as_kind(value: Any, kinds: set[str]) -> Any:
    if isinstance(value, list):
        return [_as_kind(item, kinds) for item in value]
    if kinds == {"int"} and type(value) is float and value.is_integer():
        return int(value)
    if kinds == {"float"} and type(value) is int and abs(value) < 2**53:
        return float(value)
    return value


def _drop_hub_kernels(record: dict[str, Any]) -> None:
    """An attention implementation may name a repository, whose code transformers would fetch and run."""
    for key, value in list(record.items()):
        if "_implementation" in key and "/" in str(value):
            message = f"ignoring {key}={record.pop(key)!r} in config.json: remote code needs trust_remote_code=True"
            warnings.warn(message, stacklevel=2)
        elif isinstance(value, dict):  # A nested config can have any name.
            _drop_hub_kernels(value)


def _model_class(config: Any, folder: Location, trust_remote_code: bool, code_revision: str | None) -> Any:
    names = getattr(config, "architectures", None) or []
    if trust_remote_code:
        remote = {key: ref for key, ref in getattr(config, "auto_map", {}).items() if key.startswith("AutoModel")}
        if remote:
            auto = max(remote, key=lambda key: (remote[key].rpartition(".")[2] in names, key.endswith("CausalLM")))
            options = {**folder.options, "code_revision": code_revision}
            model_class = get_class_from_dynamic_module(remote[auto], folder.name, **options)
            model_class.register_for_auto_class(auto)
            return model_class
    for name in names:
        model_class = getattr(transformers, str(name), None)
        if getattr(model_class, "config_class", None) is type(config) and hasattr(model_class, "_from_config"):
            return model_class
    for mapping in _FALLBACKS:
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model for {type(config).__name__}")


def build(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's class and the arguments for its `from_pretrained`: its configs and the other `options`."""
    folder, file, record = checkpoint.location, checkpoint.config_file, checkpoint.config
    trusted, code_revision = bool(options.pop("trust_remote_code", False)), options.pop("code_revision", None)
    dtypes: dict[str, Any] = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    with any_error_in(file):
        checkpoint.limits.check_json(record)
        _match_number_types(record)
        if not trusted:
            _drop_hub_kernels(record)
        field(record, "model_type", str)
        remote = "AutoConfig" in field(record, "auto_map", dict, {})
        if remote and not trusted and record.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("this model needs its own code; if you trust it, pass trust_remote_code=True")
        # transformers reads plain UTF-8 only, so it gets a copy.
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(record))
            source, access = scratch, {}
            if remote and trusted:
                source, access = folder.name, {**folder.options, "code_revision": code_revision}
            config, options = transformers.AutoConfig.from_pretrained(
                source, return_unused_kwargs=True, trust_remote_code=trusted, **access, **options
            )
        checkpoint.limits.check_config(config)
        for part in config, config.get_text_config(decoder=True):
            vars(part).pop("quantization_config", None)
        # from_pretrained reads these too, for the few models that have them.
        names = *getattr(config, "extra_files", ()), *getattr(config, "extra_config_files", ())
        if extra := list(filter(folder.find, names)):
            raise ValueError(f"the model also needs {listing(extra)}; load it with from_pretrained, which reads that")
        model_class = _model_class(config, folder, trusted, code_revision)
    options.pop("name_or_path", None)
    if model_class.can_generate() and "generation_config" not in options:
        with any_error_in(checkpoint.generation_file):
            if checkpoint.generation is None:  # A multimodal model's end tokens are then in its text config.
                options["generation_config"] = transformers.GenerationConfig.from_model_config(dict(record))
            else:
                options["generation_config"] = transformers.GenerationConfig.from_dict(checkpoint.generation)
    # transformers would otherwise fetch kernels from the Hub, which are remote code and cannot read packed weights.
    return model_class, {"use_kernels": False, **options, **dtypes, "config": config}
