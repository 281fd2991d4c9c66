"""Checkpoints on the Hub: every file comes from one revision, and a failed download is an error."""

import pickle
import shutil
import time

import pytest
import torch
from file_faults import visible
from gguf_models import byte_level
from mock_hub import CUT, NAME, serving
from safetensors.torch import load_file, save_file
from tiny_models import snapshot, tiny

from mxquant import MXConfig, cli, quantize_


@pytest.fixture(scope="module")
def revisions(hf, tmp_path_factory):
    """main and v1 differ in their draft weights and in a file. `sharded` has the model in a subfolder too."""
    root = tmp_path_factory.mktemp("revisions")
    for number, name in enumerate(["main", "v1", "sharded"]):
        folder, model = root / name, tiny(num_hidden_layers=1, vocab_size=640)
        model.save_pretrained(folder, max_shard_size="100KB" if name == "sharded" else "1GB")
        byte_level().save_pretrained(folder)
        (folder / "LICENSE").write_text(name)
        save_file({"v_head.weight": torch.ones(2)}, folder / "value_head.safetensors")
        if name != "sharded":
            weights = load_file(folder / "model.safetensors") | {"mtp.bias": torch.full((4,), float(number))}
            save_file(weights, folder / "model.safetensors")
    shutil.copytree(root / "v1", root / "sharded" / "inner")
    return {folder.name: folder for folder in root.iterdir()}


@pytest.fixture
def hub(revisions, tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub import constants

    with serving(revisions) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
        yield hub


def run(*arguments):
    return cli.main(["quantize", NAME, "--elem-dtype", "mxfp4", *map(str, arguments)])


def revision_of(folder):
    """What its draft weights and its licence say."""
    return ["main", "v1"][int(load_file(folder / "model.safetensors")["mtp.bias"][0])], (folder / "LICENSE").read_text()


def from_pretrained(**options):
    quantize_(model := type(tiny()).from_pretrained(NAME, use_kernels=False, **options), MXConfig())
    return model


@pytest.mark.parametrize("failure", [503, *(pytest.param(s, marks=pytest.mark.slow) for s in (CUT, 429, 401))])
@pytest.mark.parametrize(
    "part", ["chat_template.jinja", "generation_config.json", "value_head", "tokenizer.json", "model-00002", "/tree/"]
)
def test_a_failed_download_stops_the_command(hub, tmp_path, capsys, part, failure):
    hub.revisions["main"], hub.failures = hub.revisions["sharded"], {part: failure}
    assert run(tmp_path / "out") == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"cannot download {'the list of files' if part == '/tree/' else part}" in message
    assert ("RemoteProtocolError" if failure == CUT else f"answered {failure}") in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("part", ["adapter_config.json", "hf_quant_config.json", "config.json", "model.safetensors"])
def test_a_failed_request_is_no_absent_file_to_load(hf, hub, part):
    hub.failures = {f"/{part}": 503}
    with pytest.raises(OSError, match=f"cannot download {part} of {NAME}: the Hub answered 503"):
        hf.load(NAME)


@pytest.mark.filterwarnings("ignore:GGUF has no place")
@pytest.mark.parametrize("destination", ["out", "out.gguf"])
def test_a_save_that_cannot_download_writes_nothing_and_can_be_repeated(hf, hub, tmp_path, destination):
    model, hub.failures = hf.load(NAME, MXConfig()), {"chat_template.jinja": 503}
    with pytest.raises(OSError, match=r"chat_template\.jinja.*503"):
        hf.save(model, tmp_path / destination)
    assert not (tmp_path / destination).exists()
    hub.failures = {}
    hf.save(model, tmp_path / destination)
    loaded = hf.folder.source.source_of(hf.load(tmp_path / destination)).load_tokenizer()
    assert loaded.chat_template == byte_level().chat_template


@pytest.mark.slow
@pytest.mark.parametrize("how", ["offline", "outage", "unreachable"])
def test_a_complete_cache_needs_no_hub(hub, tmp_path, monkeypatch, how):
    assert run(tmp_path / "online") == 0
    hub.requests.clear()
    hub.failures = {"/": 503}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", how == "offline")
    if how == "unreachable":
        hub.shutdown()
        hub.server_close()
    assert run(tmp_path / "again") == 0
    assert visible(tmp_path / "again") == visible(tmp_path / "online")
    assert len(hub.requests) == (how == "outage")


def test_the_hub_may_go_down_between_loading_and_saving(hf, hub, tmp_path):
    assert run(tmp_path / "online") == 0
    model, hub.failures = hf.load(NAME, MXConfig()), {"/": 503}
    hf.save(model, tmp_path / "later", overwrite=True)
    assert visible(tmp_path / "later") == visible(tmp_path / "online")


def test_a_mirror_without_the_hubs_error_codes(hub, tmp_path):
    hub.is_mirror = True
    assert run(tmp_path / "out") == 0 and revision_of(tmp_path / "out") == ("main", "main")


def test_a_cache_without_the_tokenizer(hf, hub, tmp_path, capsys):
    expected, hub.failures = snapshot(hf.load(NAME)), {"/": 503}
    assert snapshot(hf.load(NAME)) == expected
    assert run(tmp_path / "out") == 1
    assert (
        "tokenizer_config.json of someone/model, which is not in the cache: the Hub answered 503"
        in capsys.readouterr().err
    )
    summary = hf.save(hf.load(NAME, MXConfig(), local_files_only=True), tmp_path / "out")
    assert summary.not_copied == (f"any file of {NAME} that is not in the cache",)


def test_offline_files_that_the_cache_lists_and_lacks_are_named(hf, hub, oracle, tmp_path):
    oracle("huggingface_hub").snapshot_download(NAME, ignore_patterns=["value_head*", "chat_template*"])
    summary = hf.save(hf.load(NAME, MXConfig(), local_files_only=True), tmp_path / "out")
    assert {"value_head.safetensors", "chat_template.jinja", "tokenizer.json"} < set(summary.not_copied)
    with pytest.raises(OSError, match=r"chat_template\.jinja .* not in the cache"):
        hf.quantize(NAME, destination=tmp_path / "other", local_files_only=True)


@pytest.mark.slow
def test_a_model_keeps_its_revision(hf, hub, tmp_path):
    models = [
        from_pretrained(revision="v1"),
        from_pretrained(revision="v1", cache_dir=tmp_path / "elsewhere"),
        from_pretrained(revision="sharded", subfolder="inner"),
        hf.load(NAME, MXConfig(), revision="v1"),
        hf.load(NAME, MXConfig(), revision="sharded", subfolder="inner"),
    ]
    before_the_push = hf.load(NAME, MXConfig()), from_pretrained()
    for index, model in enumerate(models):
        assert not hf.save(model, tmp_path / str(index)).not_copied
        assert revision_of(tmp_path / str(index)) == ("v1", "v1")
    hub.revisions["main"] = hub.revisions["v1"]
    hf.save(hf.load(NAME, MXConfig()), tmp_path / "after")
    assert revision_of(tmp_path / "after") == ("v1", "v1")
    for model in before_the_push:
        hf.save(model, tmp_path / "before")
        assert revision_of(tmp_path / "before") == ("main", "main")


def test_a_pickled_model_is_not_given_a_guessed_revision(hf, hub, tmp_path):
    data = pickle.dumps(hf.load(NAME, MXConfig(), revision="v1", token="hf_secret"))
    assert b"hf_secret" not in data
    hf.save(pickle.loads(data), tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors")["mtp.bias"][0] == 1
    hf.load(NAME)
    with pytest.raises(ValueError, match=r"2 revisions .* Set model\.name_or_path"):
        hf.save(pickle.loads(data), tmp_path / "other")


def test_the_snapshot_in_the_cache_is_the_source(hf, hub, tmp_path, capsys):
    models = hf.load(NAME, MXConfig()), from_pretrained()
    (folder,) = (tmp_path / "cache").glob("*/snapshots/*")
    before = visible(folder)
    for model in models:
        with pytest.raises(ValueError, match="is the model itself"):
            hf.save(model, folder)
        with pytest.raises(ValueError, match="is the model itself"):
            hf.save(model, (folder / "model.safetensors").resolve(), "gguf")
    assert run(folder, "--overwrite") == 1 and "is the model itself" in capsys.readouterr().err
    assert before.items() <= visible(folder).items()


def test_an_adapter_on_the_hub_and_a_wrong_name(hf, hub, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    hub.revisions["main"] = folder
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        hf.load(NAME)
    with pytest.raises(OSError, match=r"someone/typo is not a folder.*404"):
        hf.load("someone/typo")
