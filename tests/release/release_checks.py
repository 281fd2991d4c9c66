"""What the tests of each release's files share."""

import io
import os
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

import mxquant


def saved_again(value):
    """The value after `torch.save` and `torch.load`. The file may name only documented names and `_pickling`."""
    torch.save(value, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        operations = pickletools.genops(archive.read("archive/data.pkl"))
        names = [argument.split() for operation, argument, _ in operations if operation.name == "GLOBAL"]
    for module, name in names:
        if module.partition(".")[0] == "mxquant" and module != "mxquant._pickling":
            assert module in ("mxquant", "mxquant.comm") and name in sys.modules[module].__all__, f"{module}.{name}"
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_fields(found, recorded):
    """Every recorded field has its value. A class may gain fields, which an old pickle must be able to answer for."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            assert_fields(found[name], value)
    elif isinstance(recorded, list):
        for item, value in zip(found, recorded, strict=True):
            assert_fields(item, value)
    else:
        assert found == recorded


def assert_open_alone(folder, names, scratch):
    """Each pickle opens in a process that has only imported mxquant. Models are then saved under `scratch`."""
    paths = [str(Path(mxquant.__file__).parents[1]), os.environ.get("PYTHONPATH")]  # the copy that is under test
    result = subprocess.run(
        [sys.executable, folder.parent / "open_alone.py", scratch, *(folder / f"{name}.pt" for name in names)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == names, result.stderr
