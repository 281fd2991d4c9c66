"""Writing so that an interruption leaves what was there before, and never half a checkpoint."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """An empty folder under `parent` to build files in, so that renaming puts them in place. It is removed after."""
    with tempfile.TemporaryDirectory(".partial", ".mxquant-", parent, ignore_cleanup_errors=True) as private:
        folder = Path(private, "new")  # A temporary folder is private. One made inside it has the usual permissions.
        folder.mkdir()
        yield folder


def fsync_file(file: Path) -> None:
    """Make a staged file durable, and as readable as any new file: safetensors creates them private."""
    file.chmod(file.parent.stat().st_mode & 0o666)
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def fsync_folder(folder: Path) -> None:
    """Make the renames in a folder durable, on the systems that can."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Use `handler` for a signal inside the block. Only the main thread gets signals, so others skip this."""
    # A handler that C code installed shows as None, and could not be put back.
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) is None:
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Make Ctrl-C and SIGTERM take effect when the block ends."""
    with contextlib.ExitStack() as on_exit:

        def defer(number: int, frame: Any) -> None:
            on_exit.callback(signal.raise_signal, number)

        with handling(signal.SIGINT, defer), handling(signal.SIGTERM, defer):
            yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which replaces `path` if the block succeeds."""
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file, such as {path / 'model.safetensors'}")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with staging(path.parent) as folder:
        file = folder / "file"
        yield file
        fsync_file(file)
        if path.exists():
            shutil.copymode(path, file)
        file.replace(path)
    fsync_folder(path.parent)
