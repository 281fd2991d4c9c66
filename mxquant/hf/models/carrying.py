"""What a saved model takes along from its checkpoint, and which files in the destination it may replace.

A save lists the files that it copied in a record, with their checksums. The next save replaces those that are still
the same. Any other file in the folder is the user's.
"""

import contextlib
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.utils.sha import sha_fileobj

from mxquant.checkpoint import manifest
from mxquant.checkpoint.records import parse_json
from mxquant.checkpoint.stored import Stored, write_safetensors
from mxquant.hf.folder import companions
from mxquant.hf.folder.companions import PIPELINE, TOKENIZER, Companions, matching
from mxquant.hf.folder.location import walk
from mxquant.hf.folder.source import Source, identities

_RECORD = ".mxquant-copied.json"
# Not in the weights' files, because a server refuses tensors that the declared scheme does not have.
_CALIBRATION = "calibrated_scales.safetensors"
_TOKENIZER_CONFIG = "tokenizer_config.json"
# transformers no longer writes these two, but still reads them on top of whatever tokenizer is in the folder.
OLD_TOKEN_FILES = _SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"


@dataclass
class Carried:
    """What to put beside the weights, already downloaded."""

    files: dict[str, Path] = field(default_factory=dict)
    tokenizer: Any = None  # of a GGUF file
    calibration: dict[str, Stored] = field(default_factory=dict)
    stale: set[str] = field(default_factory=set)  # files in the destination that came with the earlier model
    left: list[str] = field(default_factory=list)  # the files and tensors that are not saved

    def write(self, folder: Path, exact: bool) -> None:
        """Fill an empty folder. Unless the copy must be `exact`, the user can save another tokenizer over it."""
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
        if not exact:
            with contextlib.suppress(ValueError, FileNotFoundError):  # Damaged files stay as they were copied.
                _merge_old_token_files(folder)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        if self.calibration:
            tensors = manifest.writable({name: stored.read() for name, stored in self.calibration.items()})
            write_safetensors(tensors, folder / _CALIBRATION, {"format": "pt"}, _CALIBRATION)
        if record := {name: _checksum(folder / name) for name in sorted(walk(folder, follows_links=False))}:
            (folder / _RECORD).write_text(json.dumps(record, indent=2) + "\n")


def into_file(model: Any, source: Source) -> Carried:
    """A single file holds the model and its tokenizer, and nothing else."""
    files = _survey(model, source)
    files.leave(files.copied - matching(files.copied, TOKENIZER))
    return Carried(left=[*sorted(files.left), *source.unused, *source.calibration])


def into_folder(model: Any, source: Source, path: Path, overwrite: bool, has_tokenizer: bool) -> Carried:
    """`has_tokenizer` says that the user gave a tokenizer, which then takes the place of the checkpoint's."""
    location, destination = source.location, path.resolve()
    result = Carried(calibration=source.calibration if source.is_whole else {})
    if location.is_local and location.folder == destination:  # The other files are there already.
        return result
    files = _survey(model, source)
    if location.is_local and location.folder.is_relative_to(destination):  # No copy may land in the source.
        files.leave([name for name in files.copied if (destination / name).is_relative_to(location.folder)])
    if has_tokenizer:
        files.copied -= matching(files.copied, TOKENIZER)
    if location.is_offline_by_choice:
        files.leave_unavailable_groups()
    elif location.exists and not has_tokenizer:
        companions.expect_tokenizer(location)
    if location.is_file or location.exists:  # Otherwise, what an earlier save copied may be the only copy.
        result.stale = _keep_users_files(files, destination, overwrite, has_tokenizer)

    if not location.is_file:
        result.files = files.fetch()
    elif files.copied and source.load_tokenizer:
        try:
            result.tokenizer = source.load_tokenizer()
        except ValueError:
            if overwrite:
                raise
            files.leave(files.copied)
    result.left = [*sorted(files.left), *(() if source.is_whole else source.unused)]
    return result


def _survey(model: Any, source: Source) -> Companions:
    location = source.location
    if location.is_file:
        return Companions(location, copied={_TOKENIZER_CONFIG})  # The name stands for the tokenizer in the file.
    if not location.exists:
        return Companions(location, left={f"the other files of {location.name}, which is gone"})
    folder = location.folder
    own = {file.relative_to(folder).as_posix() for file in source.files if file.is_relative_to(folder)}
    own |= {"model.safetensors.index.json", *getattr(model.config, "extra_files", ())}
    own |= {"generation_config.json"} if model.can_generate() else set()
    files = companions.survey(location, own, source.is_whole)
    if location.is_local and identities(source.files) != source.files:  # Newer files belong to another model.
        files.leave([name for name in files.copied if (folder / name).lstat().st_ctime_ns > location.time_ns])
    if not location.is_listed:
        files.left.add(f"any file of {location.name} that is not in the cache")
    return files


def _keep_users_files(files: Companions, destination: Path, overwrite: bool, has_tokenizer: bool) -> set[str]:
    """Leave the files that would replace one of the user's, and return those of an earlier save that can go."""
    present = set(walk(destination, follows_links=False))
    earlier = _copied_earlier(destination, present)
    users = present - earlier - (matching(present, TOKENIZER) if has_tokenizer else set())
    if overwrite:  # The user's own model card is never replaced.
        files.leave(companions.documents(users))
        return earlier
    files.leave([name for name in files.copied if users & {name, *map(str, PurePosixPath(name).parents)}])
    names = present | files.copied
    # The files of one tokenizer or pipeline must not be mixed with another's.
    for group in matching(names, TOKENIZER), matching(names, PIPELINE) | files.pipeline:
        if users & group:
            files.leave(group)
            earlier -= group
    return earlier


def _copied_earlier(folder: Path, present: set[str]) -> set[str]:
    """The folder's record, and the files in it that have not changed since."""
    try:
        record = parse_json((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return set()
    files = [name for name in present & record.keys() if (folder / name).is_file()]
    return {_RECORD, *(name for name in files if _checksum(folder / name) == record[name])}


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return sha_fileobj(stream).hex()


def _merge_old_token_files(folder: Path) -> None:
    """Remove those of OLD_TOKEN_FILES that tokenizer_config.json can stand for."""
    config = parse_json((folder / _TOKENIZER_CONFIG).read_bytes())
    if "added_tokens_decoder" in config:  # transformers then ignores both.
        (folder / _ADDED_TOKENS).unlink(missing_ok=True)
    else:
        config |= {key: _typed(token) for key, token in parse_json((folder / _SPECIAL_TOKENS).read_bytes()).items()}
        (folder / _TOKENIZER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    (folder / _SPECIAL_TOKENS).unlink()


def _typed(token: Any) -> Any:
    """A token with options needs a type in tokenizer_config.json."""
    if isinstance(token, list):
        return [_typed(item) for item in token]
    has_options = isinstance(token, dict) and "content" in token
    return {**token, "special": True, "__type": "AddedToken"} if has_options else token
