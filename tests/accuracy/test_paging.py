import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from tiny_models import IDS, snapshot, tiny

from mxquant import MXConfig, gptq_
from mxquant.accuracy import paging


def resident(tensor):
    """The bytes in memory of the mapping that holds a tensor."""
    for start, end, size in re.findall(
        r"^(\w+)-(\w+) .*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(start, 16) <= tensor.data_ptr() < int(end, 16):
            return 1024 * int(size)


def test_only_the_last_weights_stay_in_memory():
    size = 1 << 20
    file = paging.PageFile(40, 40 * size)
    weights = [file.store(torch.full((512, 512), float(number))) for number in range(40)]
    del file
    for number, weight in enumerate(weights):
        paging.note_use(weight)
        assert (weight == number).all() and size <= resident(weight) <= 16 * size


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_paged_model_is_the_same_model(hf, tmp_path, monkeypatch, kind):
    from mxquant.hf.workflow.paged import load_paged

    monkeypatch.setattr(paging, "_RESIDENT_WEIGHTS", 1)
    tiny(kind).save_pretrained(tmp_path)
    model, expected = (
        load_paged(hf.folder.location.Location(tmp_path), dtype="float32"),
        hf.load(tmp_path, dtype="float32"),
    )
    assert snapshot(model) == snapshot(expected) and not hasattr(model.config, "quantization_config")
    assert not model.lm_head.weight.untyped_storage().resizable()  # since it lies in the file
    for each in model, expected:
        gptq_(each, MXConfig(), [IDS, IDS + 24, IDS + 48])
    assert snapshot(model) == snapshot(expected)


def test_a_full_disk_is_an_error():
    file, limits = paging.PageFile(1, 1 << 20), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 10, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot keep the dense weights in .*; set TMPDIR"):
            file.store(torch.ones(1 << 18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
