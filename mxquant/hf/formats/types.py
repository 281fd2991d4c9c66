"""What the readers and writers of checkpoint formats take and return."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from mxquant.checkpoint.stored import Stored

# Replaces the stored parts of each packed weight by one entry that reads them, given the files' metadata. It may
# return the names of the calibrated scales that those entries apply.
Join = Callable[[dict[str, Stored], Mapping[str, str]], Collection[str] | None]


class Export(NamedTuple):
    """The contents of a checkpoint, ready to be written."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    quantization_config: dict[str, Any] | None
    untie: bool = False  # whether config.json must say that the head is no longer tied
    format: str = "dense"
    reason: str | None = None  # why the default format was passed over
    settings: Mapping[str, Any] = {}  # entries of config.json that replace the model's own
    notes: tuple[str, ...] = ()  # what the user must know before handing the checkpoint to another tool
    runs_in_vllm: bool = False
    write_file: Callable[[Path], None] | None = None  # set, in place of the contents, if the format is a single file
    nbytes: int | None = None  # the size of that file, which is known for a model on the meta device too
