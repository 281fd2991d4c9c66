"""An opened checkpoint, in the same form whichever format it was read from."""

import functools
import glob
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mxquant._messages import listing
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.limits import Limits
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.names import destinations

# Takes the stored tensors, the empty model and transformers' usual weight conversions for it. It may rename or join
# entries of the first, and returns the conversions to apply.
Arrange = Callable[[dict[str, Stored], Any, list[Any]], list[Any]]


@dataclass
class Checkpoint:
    """A model's files, opened and checked but not read, with the parts of each packed weight joined."""

    location: Location
    config: dict[str, Any]  # what config.json holds, without anything about quantization
    config_file: Path
    generation: dict[str, Any] | None  # what generation_config.json holds
    generation_file: Path
    tensors: dict[str, Stored]
    file: Path  # the weights, or their index
    arrange: Arrange
    load_tokenizer: Callable[[bool], Any]  # takes `trust_remote_code`
    needs_all_tensors: bool = False  # whether a tensor that the model does not use is an error
    calibration: dict[str, Stored] = field(default_factory=dict)  # scales of activations and KV caches, not applied
    extras: Any = None  # what the format's own writer carries into the next checkpoint

    @functools.cached_property
    def limits(self) -> Limits:
        return Limits(self.tensors)

    @property
    def files(self) -> list[Path]:
        """The files that hold the weights, and then their index and config.json."""
        files = sorted({stored.file for stored in self.tensors.values()})
        if part := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", self.file.name):
            files += self.file.parent.glob(f"{glob.escape(part[1])}-?????{part[2]}")
        return [*files, self.file, self.config_file]

    @property
    def is_packed(self) -> bool:
        return any(stored.format for stored in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor, or if that is packed, the dtype that it stands for."""
        return max(self.tensors.values(), key=lambda stored: math.prod(stored.shape)).dtype

    def check_fits(self, model: Any, conversions: list[Any]) -> None:
        """Raise unless the tensors fit the empty `model`, before any is read and any memory is spent."""
        state = model.state_dict(keep_vars=True)
        if self.needs_all_tensors and (unused := self.tensors.keys() - state.keys()):
            raise ValueError(f"{self.file}: a {type(model).__name__} has no place for {listing(sorted(unused))}")
        converted = 0
        unfilled = {name: tensor.numel() for name, tensor in state.items() if name not in model.all_tied_weights_keys}
        for name, (target, converter) in destinations(self.tensors, model, conversions).items():
            stored = self.tensors[name]
            if target not in state:
                continue
            if converter is not None:
                converted += math.prod(stored.shape)
            elif stored.shape != state[target].shape:
                raise ValueError(
                    f"{stored.file}: {name} has shape {list(stored.shape)}, but the model that {self.config_file} "
                    f"describes needs {list(state[target].shape)}"
                )
            else:
                unfilled.pop(model.all_tied_weights_keys.get(target, target), None)
        # The shapes of fused weights are known only after conversion, so this is a rough bound. It stops transformers
        # from allocating what an absurd config asks for; smaller mismatches are caught after loading.
        if sum(unfilled.values()) > 2 * converted + (1 << 24):
            raise self.missing_weights_error(unfilled)

    def missing_weights_error(self, names: Any) -> ValueError:
        return ValueError(f"{self.file} lacks weights that {self.config_file} describes: {listing(sorted(names))}")
