"""Replacing the model in a folder, so that it never holds a mixture of two and the earlier one is never lost.

No tool opens a folder that lacks config.json. So the earlier files move to a backup folder, config.json first, and the
new ones move in, config.json last. If a backup is there and config.json is not, that exchange was interrupted, and
moving the backup's files back undoes it. One process at a time does either, under a file lock.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from filelock import FileLock

from mxquant.checkpoint import atomic
from mxquant.checkpoint.records import errors_in, field, parse_json

_CONFIG = "config.json"
_BACKUP = ".mxquant-previous"
_JOURNAL = ".added.json"  # in the backup: the new files that replace none, which a restore must delete
_LOCK = ".mxquant-lock"
_LOCK_SECONDS = 120  # The lock is held for a few renames only.
_MODEL_FILES = re.compile(
    r"(generation|hf_quant|quantize|quant)_config\.json"
    r"|(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)


@contextlib.contextmanager
def publishing(folder: Path, stale: Collection[str] = (), check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """An empty folder to write a model in, whose files go to `folder` if the block succeeds.

    An earlier model there is replaced, along with the files that match a pattern in `stale`. Other files stay.
    `check` runs just before that, while no other saver can change the folder, and may raise to keep the earlier model.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic.staging(folder if folder.exists() else folder.parent) as staged:
        yield staged
        for name in _files(staged):
            atomic.fsync_file(staged / name)
        if not folder.exists():
            try:
                staged.rename(folder)
                return
            except OSError:
                # Go on only if another saver has just made the folder. If `staged` is gone, the rename took effect
                # despite the error, and an exchange with no new files would delete the model.
                if not folder.is_dir() or not staged.exists():
                    raise
        with _locked(folder):
            check()
            _exchange(folder, staged, stale)


def recover(folder: Path) -> None:
    """Wait for a save that is moving its files in, or restore the earlier model if that save was killed."""
    if (folder / _BACKUP).is_dir() and not (folder / _CONFIG).exists():
        try:
            with _locked(folder):
                pass
        except OSError as error:
            raise OSError(
                f"a save into {folder} was cut short, and the earlier model cannot be restored now ({error}). Its files"
                f" are kept in {_BACKUP} there: hf.load restores them in a writable folder, or in a copy of this one"
            ) from error


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other savers out, and make Ctrl-C and SIGTERM wait. The folder holds one whole model before and after."""
    with FileLock(folder / _LOCK, timeout=_LOCK_SECONDS), atomic.signals_deferred():
        try:
            _finish_exchange(folder)
            yield
        finally:
            _finish_exchange(folder)
            # This is safe while the lock is held: filelock tries again if the file that it locked has been deleted.
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


def model_files(folder: Path) -> set[str]:
    """The files of the model in a folder, which a save replaces."""
    return {file.name for file in folder.iterdir() if _MODEL_FILES.fullmatch(file.name) or file.name == _CONFIG}


def _exchange(folder: Path, staged: Path, stale: Collection[str]) -> None:
    new = _files(staged)
    old = model_files(folder)
    old |= {file.relative_to(folder).as_posix() for pattern in stale for file in folder.glob(pattern)}
    old |= {name for name in new if os.path.lexists(folder / name)}
    for name in old | new:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where a model keeps a file; move it away")
        for parent in (folder / parent for parent in Path(name).parents):
            if parent.is_file() or parent.is_symlink():
                raise NotADirectoryError(f"{parent} is a file or a link, where a model keeps a folder; move it away")
    with atomic.staging(folder) as backup:
        (backup / _JOURNAL).write_text(json.dumps({"added": sorted(new - old)}))
        atomic.fsync_file(backup / _JOURNAL)
        backup.rename(folder / _BACKUP)
    for name in sorted(old, key=lambda name: name != _CONFIG):
        _move(name, folder, folder / _BACKUP)
    _move_in(new, staged, folder)


def _files(folder: Path) -> set[str]:
    """The relative path of each file or link under the folder. Links are not followed."""
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_symlink() or not file.is_dir()}


def _move(name: str, source: Path, folder: Path) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).replace(folder / name)


def _move_in(names: set[str], source: Path, folder: Path) -> None:
    """Move config.json last, and only once a power cut cannot undo the other moves."""
    for name in sorted(names - {_CONFIG}):
        _move(name, source, folder)
    for parent in {folder, *((folder / name).parent for name in names)}:
        atomic.fsync_folder(parent)
    if _CONFIG in names:
        (source / _CONFIG).replace(folder / _CONFIG)
        atomic.fsync_folder(folder)


def _finish_exchange(folder: Path) -> None:
    """Undo an incomplete exchange, and remove the backup. This can be cut short and run again."""
    backup = folder / _BACKUP
    if backup.is_symlink() or not backup.is_dir():
        return
    if not (folder / _CONFIG).exists():
        with errors_in(backup / _JOURNAL):
            added = field(parse_json((backup / _JOURNAL).read_bytes()), "added", list)
        for name in [name for name in _files(folder) if name in added]:
            (folder / name).unlink()
        _move_in(_files(backup) - {_JOURNAL}, backup, folder)
    # The backup is renamed before it is deleted, so that nobody restores half of it.
    with atomic.staging(folder) as trash:
        backup.rename(trash / _BACKUP)
