"""Checking where a model will be saved. No save replaces the dense weights that the model was made from."""

import contextlib
from pathlib import Path
from typing import Any

from mxquant.checkpoint import atomic
from mxquant.hf import formats
from mxquant.hf.folder import companions
from mxquant.hf.folder.location import ADAPTER_CONFIG, Location
from mxquant.hf.folder.publish import model_files, recover
from mxquant.hf.folder.source import identities, identity, source_of
from mxquant.hf.models.origin import find_source
from mxquant.tensor import MXTensor


def check_may_replace(path: Path, is_file: bool, overwrite: bool | None) -> None:
    """Raise unless `path` is of the right kind, and holds nothing that is in the way."""
    recover(path)
    if is_file and path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file, such as {path / 'model.gguf'}")
    if not is_file and path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file; a model needs a folder")
    if overwrite is False and path.is_file():
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")
    if overwrite is False and path.is_dir() and any(not file.match(".mxquant-*") for file in path.iterdir()):
        raise FileExistsError(f"{path} is not empty; choose another folder, or pass overwrite=True")
    if path.is_dir() and (path / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{path} holds an adapter ({ADAPTER_CONFIG}), which from_pretrained would apply to the saved model; "
            "choose another folder"
        )


def check_keeps_source(model: Any, path: Path, even_if_packed: bool = False) -> None:
    """Raise if a save at `path` would replace the model's checkpoint, unless that has no dense weight to lose."""
    if not path.exists():
        return
    recover(path)
    if source_of(model) is None:
        if _is_dense_model_named(path, model.name_or_path):
            raise _replaces_source_error(path)
        with contextlib.suppress(ValueError):  # The cache has several revisions, which matters only to `hf.save`.
            find_source(model)
    if (source := source_of(model)) is None or not _would_replace(path, source.files):
        return
    source = find_source(model) or source
    packed = sum(weight.numel() for weight in model.parameters() if isinstance(weight, MXTensor))
    if even_if_packed or not source.packed_values or packed > source.packed_values:
        raise _replaces_source_error(path)


def check_destination(path: Path, format: str | None, source: Location, overwrite: bool | None) -> None:
    """Raise what `save` would raise for this destination, so that no long work is lost. Nothing is left there."""
    is_file = formats.is_file(format)
    # A local source is compared with `path` first, so that no error suggests overwriting it. One on the Hub would
    # have to be downloaded for that.
    check_may_replace(path, is_file, None if source.is_local else overwrite)
    parent = next(parent for parent in (path, *path.resolve().parents) if parent.is_dir())
    try:
        with atomic.staging(parent):
            pass
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror} in {parent}") from None
    if not source.is_file:
        _ = source.declaration  # A missing model is reported before its other files.
        source.refuse_adapter()
        companions.fetch_tokenizer(source)
        for file in () if is_file else companions.survey(source, ()).fetch().values():
            file.open("rb").close()
    if path.exists() and _would_replace(path, identities(formats.open_checkpoint(source).files)):
        raise _replaces_source_error(path)
    check_may_replace(path, is_file, overwrite)


def _replaces_source_error(path: Path) -> ValueError:
    return ValueError(f"{path} is the model itself, whose original weights would be lost; choose another place")


def _would_replace(path: Path, files: dict[Path, object]) -> bool:
    """`files` are compared by identity, then and now, so that no link or renamed folder hides one."""
    known = {*files.values(), *identities(files).values()}
    if path.is_dir():
        return any(identity(path / name) in known - {None} for name in model_files(path))
    if path.suffix.lower() != ".gguf":  # A file may also be put over one beside the weights, such as the tokenizer.
        folders = {file.parent for file in files if file.suffix in (".safetensors", ".bin")}
        known.update(identity(file) for folder in folders for file in folder.glob("*.*"))
    return identity(path) in known - {None}


def _is_dense_model_named(path: Path, name: str) -> bool:
    """For a model whose source is known only by `name`, which may be relative to an earlier working directory."""
    given, folder = Path(name).expanduser(), path.resolve()
    if name and (folder == given.resolve() or (not given.is_absolute() and folder.name == given.name)):
        with contextlib.suppress(OSError, ValueError):
            return not Location(folder).declaration.quantization
    return False
