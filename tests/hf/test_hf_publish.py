"""A save that fails, is killed or meets another one leaves one whole model."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from file_faults import at_file_operations, failing_runs, killed_copies, visible
from tiny_models import snapshot, tiny

from mxquant import MXConfig, cli, quantize_

BACKUP = ".mxquant-previous"


@pytest.fixture(scope="module")
def model(hf):
    quantize_(model := tiny(num_hidden_layers=1), MXConfig())
    return model


@pytest.fixture(scope="module")
def root(hf, tmp_path_factory):
    """`old` is a model in shards, with a tokenizer and a user's files. `dense` has another tokenizer."""
    root = tmp_path_factory.mktemp("publish")
    tiny().save_pretrained(root / "old", max_shard_size="120KB")
    tiny(num_hidden_layers=1).save_pretrained(root / "dense")
    (root / "old" / "runs").mkdir()
    for name in "tokenizer.json", "merges.txt", "notes.txt", "runs/log", "runs/step":
        (root / "old" / name).write_text("old")
    for name in "tokenizer.json", "vocab.txt":
        (root / "dense" / name).write_text("new")
    return root


class Save:
    """Saves into `folder`, which holds the files `old` after `reset`, and `new` after a save."""

    def __init__(self, run, folder, source):
        self.run, self.folder, self.source = run, folder, source
        self.reset()
        self.old = visible(folder)
        self()
        self.new = visible(folder)
        self.reset()

    def __call__(self):
        self.run(self.folder)

    def reset(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.source:
            shutil.copytree(self.source, self.folder)

    def outcome(self, folder=None):
        found = visible(folder or self.folder)
        assert found in (self.old, self.new), sorted(found)
        return "old" if found == self.old else "new"


@pytest.fixture
def save(hf, root, tmp_path):
    """The part of a save that changes the folder, which is quick enough to repeat."""

    def publish(folder):
        with hf.folder.publish.publishing(folder) as staged:
            for name in "config.json", "model.safetensors":
                shutil.copyfile(root / "dense" / name, staged / name)
            for name in "runs/step", "pooling/step":  # one in a folder that the user has, and one in a new folder
                (staged / name).parent.mkdir()
                (staged / name).write_text("new")

    return Save(publish, tmp_path / "out", root / "old")


@pytest.fixture(params=["files", *(pytest.param(how, marks=pytest.mark.slow) for how in ("save", "new", "command"))])
def any_save(request, hf, model, save, root):
    def command(folder):
        cli.main(["quantize", str(root / "dense"), str(folder), "--overwrite", "--elem-dtype", "mxfp4"])

    if request.param == "new":
        return Save(partial(hf.save, model), save.folder, None)
    if request.param == "save":
        save = Save(partial(hf.save, model), save.folder, save.source)
    if request.param == "command":
        save = Save(command, save.folder, save.source)
        assert (save.new["tokenizer.json"], "merges.txt" in save.new) == (b"new", False)
    assert save.new["notes.txt"] == save.new["runs/log"] == b"old"
    return save


@pytest.mark.parametrize("error", [OSError, pytest.param(KeyboardInterrupt, marks=pytest.mark.slow)])
def test_a_failure_at_each_file_operation(any_save, error):
    outcomes = []
    for _ in failing_runs(any_save, error):
        outcomes.append(any_save.outcome())
        any_save.reset()
    assert set(outcomes) == {"old", "new"}


@pytest.mark.slow
def test_a_disk_that_fails_for_good(hf, save):
    for _ in failing_runs(save, OSError, lasting=True):
        hf.folder.publish.recover(save.folder)
        save.outcome()
        save.reset()


def test_a_kill_at_each_file_operation(hf, any_save, tmp_path):
    any_save.folder.mkdir(exist_ok=True)
    outcomes = []
    for folder in killed_copies(any_save, any_save.folder, tmp_path / "killed"):
        if (folder / "config.json").exists():  # Other readers may open it as it is.
            any_save.outcome(folder)
        hf.folder.publish.recover(folder)
        outcomes.append(any_save.outcome(folder))
    assert set(outcomes) == {"old", "new"}


@pytest.fixture
def killed(save, tmp_path):
    """The folder after a kill just before the new config.json arrived."""
    copies = killed_copies(save, save.folder, tmp_path / "killed")
    return [folder for folder in copies if not (folder / "config.json").exists()][-1]


def test_loading_restores_the_earlier_model(hf, save, killed):
    assert snapshot(hf.load(killed)) == snapshot(tiny())
    assert save.outcome(killed) == "old" and not (killed / BACKUP).exists()


def test_saving_after_a_kill(save, killed, root, capsys):
    save.run(again := shutil.copytree(killed, killed.with_name("again")))
    assert save.outcome(again) == "new" and not (again / BACKUP).exists()
    assert cli.main(["quantize", str(root / "dense"), str(killed)]) == 1
    assert "pass --overwrite" in capsys.readouterr().err and save.outcome(killed) == "old"


def test_a_kill_during_recovery(hf, save, killed, tmp_path):
    for folder in killed_copies(lambda: hf.folder.publish.recover(killed), killed, tmp_path / "twice"):
        hf.folder.publish.recover(folder)
        assert save.outcome(folder) == "old"


def test_a_folder_that_cannot_be_restored_says_where_the_model_is(hf, killed):
    def read_only(name):
        if name in ("unlink", "replace"):
            raise PermissionError("Read-only file system")

    with at_file_operations(read_only), pytest.raises(OSError, match=f"cut short.*Read-only.*kept in {BACKUP}"):
        hf.load(killed)


def test_recovery_keeps_a_model_that_another_tool_saved_since(hf, killed):
    (other := tiny("gpt2")).save_pretrained(killed)
    assert snapshot(hf.load(killed)) == snapshot(other)


def test_recovery_stays_inside_the_folder(hf, save, killed):
    (outside := killed.with_name("outside")).touch()
    journal = killed / BACKUP / ".added.json"
    journal.write_text(json.dumps({"added": ["../outside", str(outside), "model.safetensors", "pooling/step"]}))
    hf.folder.publish.recover(killed)
    assert outside.exists() and save.outcome(killed) == "old"


@pytest.mark.slow
def test_a_real_sigkill(hf, save, root):
    script = """
import os, signal, sys
from mxquant import cli
replace = os.replace
def killing(source, target):
    if str(target).endswith("vocab.txt"):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = killing
cli.main(sys.argv[1:])
"""
    command = [
        sys.executable,
        "-c",
        script,
        "quantize",
        root / "dense",
        save.folder,
        "--overwrite",
        "--elem-dtype",
        "mxfp4",
    ]
    assert subprocess.run(command, timeout=900).returncode == -signal.SIGKILL
    assert not (save.folder / "config.json").exists()
    assert snapshot(hf.load(save.folder)) == snapshot(tiny()) and save.outcome() == "old"


def test_ctrl_c_held_down_waits_for_the_exchange(save):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.

    def press(name):
        if name == "replace" and (save.folder / BACKUP).exists():
            os.kill(os.getpid(), signal.SIGINT)

    try:
        with at_file_operations(press), pytest.raises(KeyboardInterrupt):
            save()
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert save.outcome() == "new" and not list(save.folder.glob(".mxquant-*"))


@pytest.mark.parametrize("exists", [False, True])
def test_savers_at_once_never_mix(hf, tmp_path, exists):
    def files(saver):
        return dict.fromkeys(
            ["config.json", "tokenizer.json", f"model-0000{saver}-of-00009.safetensors"], b"%d" % saver
        )

    def run(saver):
        with hf.folder.publish.publishing(folder) as staged:
            for name, data in files(saver).items():
                (staged / name).write_bytes(data)
            ready.wait(60)

    ready = threading.Barrier(4)
    for attempt in range(3):
        folder = tmp_path / str(attempt)
        if exists:
            folder.mkdir()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run, range(4)))
        assert visible(folder) in map(files, range(4)) and not list(tmp_path.rglob(".mxquant-*"))


def test_a_load_notices_a_save_that_overtakes_it(hf, save, monkeypatch):
    weights = hf.folder.location.Location.weights
    monkeypatch.setattr(hf.folder.location.Location, "weights", lambda *args: save() or weights(*args))
    with pytest.raises(OSError, match="while it was being opened; load it again"):
        hf.load(save.folder)


def test_a_folder_with_the_name_of_a_models_file_is_kept(save):
    (save.folder / "runs").rename(save.folder / "model.safetensors")
    before = visible(save.folder)
    with pytest.raises(IsADirectoryError, match=r"model\.safetensors is a folder"):
        save()
    assert visible(save.folder) == before
