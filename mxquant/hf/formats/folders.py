"""What the formats that store a model as a transformers folder share: recognising one, and opening its files."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.checkpoint import Arrange, Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.formats import experts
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
    file, tensors, metadata = location.weights(explicit, variant)
    with errors_in(file):
        join(tensors, metadata)
    generation_file = location.find("generation_config.json")
    with errors_in(generation_file):
        generation = generation_file and parse_json(generation_file.read_bytes())

    def tokenizer(trust_remote_code: bool) -> Any:
        with errors_in(f"cannot load the tokenizer of {location.name}"):
            return AutoTokenizer.from_pretrained(location.name, trust_remote_code=trust_remote_code, **location.options)

    return Checkpoint(
        location, config, config_file, generation, generation_file or config_file, tensors, file, arrange, tokenizer
    )
