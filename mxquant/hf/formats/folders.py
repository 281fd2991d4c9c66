"""What the formats that store a model as a transformers folder share: recognising one, and opening its files."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

from mxquant.checkpoint.records import any_error_in, errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.checkpoint import Arrange, Checkpoint
from mxquant.hf.folder.companions import fetch_tokenizer
from mxquant.hf.folder.location import Location
from mxquant.hf.formats import experts, layers
from mxquant.hf.formats.types import Join


def declares(method: str | None) -> Callable[[Location], bool]:
    """A test for a folder whose `quant_method` is `method`; with None, for one that declares no quantization."""
    return lambda location: location.declaration.quantization.get("quant_method") == method


def _stack_experts(tensors: dict[str, Stored], model: Any, conversions: list[Any]) -> list[Any]:
    experts.stack(tensors, model, conversions)
    return conversions


def read(
    reader: Callable[[dict[str, Any]], Join],
    location: Location,
    variant: str | None,
    arrange: Arrange = _stack_experts,
    restore_config: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
) -> Checkpoint:
    """Open a folder. `reader` checks its quantization_config, before any weights are fetched."""
    config, config_file, quantization, quantization_file = copy.deepcopy(location.declaration)
    with errors_in(quantization_file):
        join = reader(quantization)
    with errors_in(config_file):
        if restore_config:
            restore_config(config, quantization)
        explicit = field(config, "transformers_weights", str, None)
    config.pop("transformers_weights", None)
    # This is fetched first, so that a cache which has the weights has it too.
    generation_file = location.find("generation_config.json")
    with errors_in(generation_file):
        generation = parse_json(generation_file.read_bytes()) if generation_file else None
    file, tensors, metadata = location.weights(explicit, variant)
    scales = layers.static_scales(tensors)
    with errors_in(file):
        applied = join(tensors, metadata) or ()
    return Checkpoint(
        location,
        config,
        config_file,
        generation,
        generation_file or config_file,
        tensors,
        file,
        arrange,
        functools.partial(_load_tokenizer, location),
        calibration={name: stored for name, stored in scales.items() if name not in tensors and name not in applied},
    )


def _load_tokenizer(location: Location, trust_remote_code: bool) -> Any:
    if not location.is_local:
        fetch_tokenizer(location)
    # Given the folder, transformers cannot skip a file over a failed request. Only remote code needs the name.
    name, options = (location.name, location.options) if trust_remote_code else (str(location.folder), {})
    with any_error_in(f"cannot load the tokenizer of {location.name}"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
