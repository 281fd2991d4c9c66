"""Finding a model's files, in a folder or on the Hub, and opening its weights without reading them."""

import contextlib
import functools
import os
import pickle
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import torch
from huggingface_hub import RepoFile, list_repo_tree
from huggingface_hub.utils import httpx
from transformers.utils import hub

from mxquant._messages import listing
from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored, open_safetensors
from mxquant.hf.folder.publish import recover
from mxquant.hf.folder.recognition import pop_declaration

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class Declaration(NamedTuple):
    """A folder's config.json, split into the model's settings and those of its quantization."""

    config: dict[str, Any]
    config_file: Path
    quantization: dict[str, Any]  # empty for a dense checkpoint
    quantization_file: Path


class Location:
    """Where a checkpoint is: a local file or folder, or a repository on the Hub. `options` are among HUB_OPTIONS.

    Nothing is looked up until a file is asked for. A repository then stays at one revision.
    """

    def __init__(self, name_or_path: str | os.PathLike[str], **options: Any) -> None:
        self.name, self._options = os.path.expanduser(name_or_path), options
        is_path = not isinstance(name_or_path, str) or self.name.startswith((".", "/")) or self.name.count("/") > 1
        self.is_local = is_path or os.path.exists(self.name)
        self._versions: dict[Path, object] = {}

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The arguments with which transformers finds the same files."""
        options = self._options
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        if self.is_local and not os.path.isdir(self.name):
            raise FileNotFoundError(f"there is no folder {self.name}")
        if self.is_local:
            recover(Path(self.name, options.get("subfolder") or ""))
        access = {key: options[key] for key in ("token", "local_files_only", "cache_dir") if key in options}
        return options | {"revision": hub.resolve_revision(self.name, options.get("revision"), **access)}

    @functools.cached_property
    def declaration(self) -> Declaration:
        """What the folder's config.json says."""
        if (file := self.find("config.json")) is None:
            local = "has no config.json, so it is not a finished transformers model"
            remote = "is not a folder, and the Hub or its cache has no config.json for it"
            raise FileNotFoundError(f"{self.name} {local if self.is_local else remote}")
        self.watch(file)
        with errors_in(file):
            config = parse_json(file.read_bytes())
        return Declaration(config, file, *pop_declaration(config, file, self.find))

    def watch(self, file: Path) -> None:
        """Note the version of the file that a saver replaces first, for `check_unchanged`."""
        self._versions[file] = _version(file)

    def check_unchanged(self) -> None:
        """Raise if another model was saved here meanwhile, so that the opened files may be a mixture of two."""
        if self.is_local and any(_version(file) != version for file, version in self._versions.items()):
            raise OSError(f"a model was saved into {self.name} while it was being opened; load it again")

    def find(self, name: str) -> Path | None:
        """The path of one of the model's files, downloaded if need be, or None if it has no such file."""
        if self.is_local:
            file = Path(self.name, self.options.get("subfolder") or "", name)
            return file if file.is_file() else None
        # Offline, an optional file that is not cached counts as absent. Only config.json raises a connection error.
        options = {**self.options, "_raise_exceptions_for_connection_errors": name == "config.json"}
        found = hub.cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **options)
        return found and Path(found)

    def sizes(self) -> dict[str, int]:
        """The size of each file, by the name that `find` takes. If the Hub is out of reach, those in its cache."""
        if not self.is_local and not self.options.get("local_files_only"):
            subfolder = self.options.get("subfolder")
            access: dict[str, Any] = {key: self.options.get(key) for key in ("revision", "token")}
            with contextlib.suppress(OSError, httpx.HTTPError):
                files = list_repo_tree(self.name, subfolder or None, recursive=True, **access)
                sizes = {PurePosixPath(file.path): file.size for file in files if isinstance(file, RepoFile)}
                return {_inside(str(path.relative_to(subfolder or ""))): size for path, size in sizes.items()}
        config = self.find("config.json")
        paths = {path: path.relative_to(config.parent) for path in config.parent.rglob("*")} if config else {}
        return {name.as_posix(): path.stat().st_size for path, name in paths.items() if path.is_file()}

    def weights(self, explicit: str | None, variant: str | None) -> tuple[Path, dict[str, Stored], dict[str, str]]:
        """The weights file or the index, and the tensors and metadata that it leads to."""
        infix = f".{variant}" if variant else ""
        stems = ("model", ".safetensors"), ("pytorch_model", ".bin")
        names = [name for stem, ext in stems for name in (f"{stem}{infix}{ext}", f"{stem}{ext}.index{infix}.json")]
        if explicit is not None:
            with errors_in(self.find("config.json")):
                names = [_inside(explicit)]
        file = next(filter(None, map(self.find, names)), None)
        if file is None:
            raise FileNotFoundError(f"{self.name} has no weights: none of {', '.join(names)} is there")
        if file.suffix != ".json":
            return file, *_open([file], {})

        with errors_in(file):
            weight_map = field(parse_json(file.read_bytes()), "weight_map", dict)
            weight_map = {name: _inside(field(weight_map, name, str)) for name in weight_map}
            shards = sorted(set(weight_map.values()))
            if not shards:
                raise ValueError("'weight_map' is empty")
        found = {shard: self.find(shard) for shard in shards}
        if missing := [shard for shard in shards if found[shard] is None]:
            raise FileNotFoundError(f"{file} lists shards that are missing: {listing(missing)}")
        index = {name: found[shard] for name, shard in weight_map.items()}
        return file, *_open([path for path in found.values() if path], index)


def _version(file: Path) -> tuple[int, int] | None:
    """A value that changes whenever the file is replaced or moved."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


def _inside(name: str) -> str:
    """A file's name, normalised, if it stays in its folder on every system.

    Links are not followed to check: the Hub's cache is made of links that lead out of the model's folder.
    """
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"the file name {name!r} leads outside the model's folder")
    return path.as_posix()


def _open(files: list[Path], index: dict[str, Path | None]) -> tuple[dict[str, Stored], dict[str, str]]:
    if files[0].suffix != ".bin":
        return open_safetensors(files, index)
    tensors = {}
    for file in files:
        try:
            state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError) as error:
            raise ValueError(f"{file} is truncated, damaged or holds more than tensors") from error
        if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
            raise ValueError(f"{file} does not hold a state dict")
        for name, tensor in state.items():
            tensors[name] = Stored(file, tuple(tensor.shape), tensor.dtype, functools.partial(torch.clone, tensor))
    return tensors, {}
