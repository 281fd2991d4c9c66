"""What a saved model takes along from its checkpoint, besides the tensors that the formats write."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxquant.checkpoint import manifest
from mxquant.checkpoint.stored import Stored, write_safetensors
from mxquant.hf.folder import companions
from mxquant.hf.folder import tokenizer as tokenizer_files
from mxquant.hf.folder.companions import Companions
from mxquant.hf.folder.source import Source, identities

# Not in the weights' files, because a server refuses tensors that the declared scheme does not have.
_CALIBRATION = "calibrated_scales.safetensors"


@dataclass
class Carried:
    """What to put beside the weights, already downloaded."""

    files: dict[str, Path] = field(default_factory=dict)
    tokenizer_config: dict[str, Any] | None = None
    tokenizer: Any = None  # of a GGUF file
    calibration: dict[str, Stored] = field(default_factory=dict)
    stale: set[str] = field(default_factory=set)  # files in the destination that came with the earlier model
    left: list[str] = field(default_factory=list)  # the files and tensors that are not saved

    def write(self, folder: Path) -> None:
        companions.copy(self.files, folder)
        if self.tokenizer_config is not None:
            text = json.dumps(self.tokenizer_config, indent=2) + "\n"
            (folder / tokenizer_files.CONFIG).write_text(text)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder, save_jinja_files=False)
        if self.calibration:
            tensors = manifest.writable({name: stored.read() for name, stored in self.calibration.items()})
            write_safetensors(tensors, folder / _CALIBRATION, {"format": "pt"}, _CALIBRATION)


def into_file(model: Any, source: Source | None) -> Carried:
    """A single file holds the model and its tokenizer, and nothing else."""
    if source is None:
        return Carried()
    files = _survey(model, source)
    left = files.left | (files.copied - files.matching(companions.TOKENIZER))
    return Carried(left=[*sorted(left), *source.unloaded_names, *source.calibration])


def into_folder(model: Any, source: Source | None, path: Path, overwrite: bool | None, has_tokenizer: bool) -> Carried:
    """`has_tokenizer` says that the user gave a tokenizer, which then takes the place of the checkpoint's."""
    if source is None:
        return Carried()
    location, destination = source.location, path.resolve()
    result = Carried(calibration=source.calibration if source.unloaded is not None else {})
    if location.is_local and location.folder == destination:  # The other files are there already.
        return result
    files = _survey(model, source)
    if location.is_local and location.folder.is_relative_to(destination):
        files.leave([name for name in files.copied if (destination / name).is_relative_to(location.folder)])
    takes_what_is_cached = overwrite is None and location.is_offline_by_choice
    if has_tokenizer:
        files.copied -= files.matching(companions.TOKENIZER)
    elif location.is_file:
        files.copied.add(tokenizer_files.CONFIG)  # It stands for the tokenizer in the file.
    elif location.exists and not takes_what_is_cached:
        companions.expect_tokenizer(location)
    if location.is_file or location.exists:
        result.stale = companions.keep_users_files(files, path, overwrite, has_tokenizer)
    if takes_what_is_cached:
        files.leave_unavailable_groups()

    if not location.is_file:
        result.files = files.fetch()
    elif files.copied and source.load_tokenizer:
        try:
            result.tokenizer = source.load_tokenizer()
        except ValueError:
            if overwrite is not None:
                raise
            files.leave(files.copied)
    if overwrite is None:
        _merge_tokenizer_files(result, files)
    result.left = [*sorted(files.left), *(source.unloaded_names if source.unloaded is None else ())]
    return result


def _survey(model: Any, source: Source) -> Companions:
    location = source.location
    if location.is_file:
        return Companions(location)
    if not location.exists:
        return Companions(location, left={f"the other files of {location.name}, which is gone"})
    folder = location.folder
    own = {file.relative_to(folder).as_posix() for file in source.files if file.is_relative_to(folder)}
    own |= {"model.safetensors.index.json", *getattr(model.config, "extra_files", ())}
    own |= {"generation_config.json"} if model.can_generate() else set()
    files = companions.survey(location, own, is_whole=source.unloaded is not None)
    if location.is_local and identities(source.files) != source.files:  # Newer files belong to another model.
        files.leave([name for name in files.copied if (folder / name).lstat().st_ctime_ns > location.time_ns])
    if not location.is_listed:
        files.left.add(f"any file of {location.name} that is not in the cache")
    return files


def _merge_tokenizer_files(carried: Carried, files: Companions) -> None:
    """Leave no file that would override a tokenizer which the user saves in the folder afterwards."""
    merged = files.matching((tokenizer_files.SPECIAL_TOKENS, tokenizer_files.ADDED_TOKENS))
    if tokenizer_files.CONFIG in files.copied and not files.matching(companions.PROCESSOR):
        merged |= files.matching(companions.TEMPLATES)  # A processor reads its template only from a file.
    try:
        if merged:
            names = {*merged, *files.matching(("tokenizer.json", tokenizer_files.CONFIG))}
            carried.tokenizer_config = tokenizer_files.merged_config({n: carried.files[n] for n in sorted(names)})
        files.copied -= merged
        files.leave(["tekken.json"])
    except ValueError:  # The files are damaged, and a part of a tokenizer would mislead.
        files.leave(files.matching(companions.TOKENIZER))
    carried.files = {name: file for name, file in carried.files.items() if name in files.copied}
