"""Finding a model's files, in a folder or on the Hub, and opening its weights without reading them."""

import functools
import os
import pickle
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from mxquant._messages import listing
from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored, open_safetensors
from mxquant.hf.folder.hub import Repository
from mxquant.hf.folder.publish import recover
from mxquant.hf.folder.recognition import pop_declaration

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
ADAPTER_CONFIG = "adapter_config.json"


class Declaration(NamedTuple):
    """A folder's config.json, split into the model's settings and those of its quantization."""

    config: dict[str, Any]
    config_file: Path
    quantization: dict[str, Any]  # empty for a dense checkpoint
    quantization_file: Path


class Location:
    """Where a checkpoint is: a local file or folder, or a repository on the Hub. `options` are among HUB_OPTIONS.

    A path is resolved at once, so a later change of the working directory or of a link has no effect. The Hub is not
    asked until a file is needed, and the repository then stays at one commit.
    """

    def __init__(self, name_or_path: str | os.PathLike[str], **options: Any) -> None:
        self.given_name = name = os.path.expanduser(name_or_path)
        is_path = not isinstance(name_or_path, str) or name.startswith((".", "/")) or name.count("/") > 1
        self.is_file = os.path.isfile(name) or (name.lower().endswith(".gguf") and not os.path.isdir(name))
        self.is_local = is_path or self.is_file or os.path.exists(name)
        if self.is_file:  # It keeps its own name, by which the other parts of a split file are found.
            name = str(Path(name).parent.resolve() / Path(name).name)
        elif self.is_local:
            name = os.path.realpath(name)
        if options.get("cache_dir"):
            options["cache_dir"] = Path(options["cache_dir"]).expanduser().resolve()
        self.name, self._options = name, options
        self.time_ns = time.time_ns()
        self._path = Path(name, options.get("subfolder") or "").resolve()
        self._versions: dict[Path, object] = {}

    @functools.cached_property
    def _repository(self) -> Repository:
        return Repository(self.name, self._options)

    @property
    def folder(self) -> Path:
        """The folder that holds config.json. For a repository, that is in the cache."""
        return self._path if self.is_local else self.declaration.config_file.parent

    @property
    def exists(self) -> bool:
        """Whether the folder is still there, on disk or in the cache."""
        folder = self._path if self.is_local else self._repository.folder
        return folder is not None and folder.is_dir()

    @property
    def options(self) -> dict[str, Any]:
        """The arguments with which transformers finds the same files."""
        if self.is_local:
            return self._options
        return self._options | {"revision": self._repository.revision, "local_files_only": self._repository.is_offline}

    @property
    def is_offline_by_choice(self) -> bool:
        return not self.is_local and self._repository.is_offline and not self._repository.outage

    @property
    def is_listed(self) -> bool:
        """Whether `sizes` names every file. Offline, it may name only those in the cache."""
        return self.is_local or self._repository.is_listed

    @functools.cached_property
    def declaration(self) -> Declaration:
        """What the folder's config.json says."""
        if self.is_file:
            raise NotADirectoryError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        if self.is_local and not os.path.isdir(self.name):
            raise FileNotFoundError(f"there is no folder {self.name}")
        if self.is_local:
            recover(self._path)
        if (file := self.find("config.json")) is None:
            self.refuse_adapter()
            local = "has no config.json, so it is not a finished transformers model"
            remote = "is not a folder, and the Hub or its cache has no config.json for it"
            raise FileNotFoundError(f"{self.name} {local if self.is_local else remote}")
        self.watch(file)
        with errors_in(file):
            config = parse_json(file.read_bytes())
        return Declaration(config, file, *pop_declaration(config, file, self.find))

    def refuse_adapter(self) -> None:
        """Raise if `from_pretrained` would apply a PEFT adapter, without which the model would be another one."""
        if not self.is_file and self.find(ADAPTER_CONFIG):
            raise ValueError(
                f"{self.name} holds a PEFT adapter ({ADAPTER_CONFIG}), which mxquant does not apply while loading. "
                "Merge it first, with PEFT's merge_and_unload() and save_pretrained() into another folder; or keep it "
                "in a folder of its own, for PeftModel.from_pretrained(hf.load(base), adapter)"
            )

    def watch(self, file: Path) -> None:
        """Note the version of the file that a saver replaces first, for `check_unchanged`."""
        self._versions[file] = _version(file)

    def check_unchanged(self) -> None:
        """Raise if another model was saved here meanwhile, so that the opened files may be a mixture of two."""
        if self.is_local and any(_version(file) != version for file, version in self._versions.items()):
            raise OSError(f"a model was saved into {self.name} while it was being opened; load it again")

    def find(self, name: str, is_expected: bool = False) -> Path | None:
        """The path of one of the model's files, downloaded if need be, or None if it has no such file."""
        if not self.is_local:
            return self._repository.find(_inside(name), is_expected)
        file = self._path / name
        if file.is_symlink() and not file.exists():
            raise FileNotFoundError(f"{file} is a link to {file.readlink()}, which does not exist")
        return file if file.is_file() else None

    @property
    def sizes(self) -> dict[str, int | None]:
        """The size of each file, by the name that `find` takes. It is None for one that cannot be read."""
        if not self.is_local:
            return self._repository.sizes
        files = {name: self._path / name for name in walk(self._path, follows_links=True)}
        return {name: file.stat().st_size if file.is_file() else None for name, file in files.items()}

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


def walk(folder: Path, follows_links: bool) -> Iterator[str]:
    """The relative name of each file. A hidden folder is one entry. Links to folders are followed only at the top."""
    for top in folder.iterdir() if folder.is_dir() else ():
        is_entered = not top.name.startswith(".") and (follows_links or not top.is_symlink())
        if is_entered and top.is_dir() and os.access(top, os.R_OK | os.X_OK):
            yield from (f"{top.name}/{name}" for name in walk(top, follows_links=False))
        else:
            yield top.name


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
