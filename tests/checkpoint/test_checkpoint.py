import copy
import functools
import json
import os
import stat
from pathlib import Path

import pytest
import torch
from file_faults import failing_runs, killed_copies
from hypothesis import given
from hypothesis import strategies as st
from mutations import mutated, seeded
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import logits, snapshot, tiny
from torch import nn

import mxquant
from mxquant import Float8Config, MXConfig, MXTensor, checkpoint, ops, quantize_
from mxquant.formats import ELEMENTS, Format
from mxquant.tensor import wrap

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"


class Net(nn.Module):
    def __init__(self, hidden=72):
        super().__init__()
        self.embed, self.up, self.norm = nn.Embedding(10, 64), nn.Linear(64, hidden), nn.BatchNorm1d(hidden)
        self.down, self.lm_head = nn.Linear(hidden, 64), nn.Linear(64, 10, bias=False)
        self.lm_head.weight = self.embed.weight
        self.register_buffer("gain", torch.linspace(1, 2, 64), persistent=False)
        self.eval()

    def forward(self):
        return self.lm_head(self.down(self.norm(self.up(self.embed(torch.arange(10)) * self.gain))))


def holding(**tensors):
    return nn.ParameterDict({name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()})


def on_meta(build):
    with torch.device("meta"):
        return build()


def quantized(config=None, filter_fn=None):
    model = Net()
    quantize_(model, config or MXConfig(), filter_fn)
    return model


@pytest.fixture
def file(tmp_path):
    mxquant.save(quantized(), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("target", [Net, lambda: on_meta(Net), lambda: quantized(MXConfig(elem_dtype="int8"))])
@pytest.mark.parametrize(
    "config",
    [
        *(MXConfig(elem_dtype=name) for name in (*ELEMENTS, "q5_0")),
        MXConfig(block_size=256, hadamard=True, activation_dtype="fp8_e4m3"),
        MXConfig(round_scales_to_power_of_2=False, activation_dtype="fp4_e2m1"),
        Float8Config(quantize_activations=True),
        Float8Config(elem_dtype="fp8_e5m2", granularity="tensor", round_scales_to_power_of_2=True),
    ],
    ids=lambda config: config.weight_format.spec,
)
def test_every_format_loads_into_dense_meta_and_quantized_models(config, target, tmp_path):
    model, loaded = quantized(config), target()
    mxquant.save(model, tmp_path / "a")
    mxquant.load(loaded, tmp_path / "a")
    assert snapshot(loaded) == snapshot(model)
    assert torch.equal(loaded(), model())
    assert loaded.lm_head.weight is loaded.embed.weight
    assert not loaded.up.weight.requires_grad and loaded.up.bias.requires_grad
    mxquant.save(loaded, tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_any_rank_axis_and_view(tmp_path):
    x = torch.randn(3, 40, 5)
    nvfp4 = ops.cast(x, Format("fp4_e2m1", 16, "e4m3", "nearest"))
    shared, whole = torch.arange(12.0).view(3, 4), MXTensor.from_hp(torch.randn(4, 96))
    model = holding(
        **{f"axis{axis}": MXTensor.from_hp(x, axis=axis) for axis in range(3)},
        vector=MXTensor.from_hp(x[0, :, 0].half()),
        reciprocal=wrap(nvfp4._replace(format=Format("fp4_e2m1", 16, "e4m3", "nearest", reciprocal=True)), x.dtype),
        no_rows=MXTensor.from_hp(torch.zeros(0, 64)),
        no_columns=MXTensor.from_hp(torch.zeros(4, 0)),
        whole=whole,
        transposed=whole.t(),
        sliced=whole[1:, 32:],
        dense=shared,
        dense_transposed=shared.t(),
        dense_row=shared[1],
    )
    mxquant.save(model, tmp_path / "a")
    loaded = holding(**{name: torch.empty(t.shape, device="meta") for name, t in model.items()})
    mxquant.load(loaded, tmp_path / "a")
    assert snapshot(loaded) == snapshot(model)


def test_ties_follow_the_file(tmp_path):
    mxquant.save(quantized(filter_fn=lambda module, name: True), tmp_path / "tied")
    assert "lm_head.weight" not in load_file(tmp_path / "tied")
    model = on_meta(Net).to_empty(device="cpu")
    model.lm_head.weight = nn.Parameter(torch.empty(10, 64))
    mxquant.load(model, tmp_path / "tied")
    assert isinstance(model.embed.weight, MXTensor) and model.lm_head.weight is model.embed.weight

    untied = Net()
    untied.lm_head.weight = nn.Parameter(torch.ones(10, 64))
    mxquant.save(untied, tmp_path / "untied")
    mxquant.load(model := Net(), tmp_path / "untied")
    assert snapshot(model) == snapshot(untied)


def test_a_real_model_keeps_its_dtype_and_its_dense_parameters(file):
    model = Net().bfloat16()
    bias = model.up.bias
    mxquant.load(model, file)
    assert model.up.weight.dtype == torch.bfloat16 and model.up.bias is bias
    assert torch.equal(bias, load_file(file)["up.bias"].bfloat16())


def test_a_dense_file_replaces_packed_weights(tmp_path):
    mxquant.save(dense := Net(), tmp_path / "a")
    mxquant.load(model := quantized(), tmp_path / "a")
    assert snapshot(model) == snapshot(dense)


def test_under_inference_mode(file):
    with torch.inference_mode():
        mxquant.load(model := Net(), file)
        mxquant.save(model, file.with_name("again"))
    assert file.with_name("again").read_bytes() == file.read_bytes()


def test_a_transformers_model_on_meta_gets_its_rotary_table(oracle, tmp_path):
    oracle("transformers")
    quantize_(model := tiny(), MXConfig())
    mxquant.save(model, tmp_path / "a")
    mxquant.load(loaded := on_meta(tiny), tmp_path / "a")
    assert torch.equal(logits(loaded), logits(model))


class Counting(nn.Linear):
    count = None

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


@pytest.mark.parametrize("count", [{"steps": [1, 2]}, torch.arange(3)])
def test_extra_state(tmp_path, count):
    model, loaded = Counting(2, 2), Counting(2, 2)
    model.count = count
    mxquant.save(model, tmp_path / "a")
    mxquant.load(loaded, tmp_path / "a")
    assert snapshot(loaded) == snapshot(model)
    model.count = object()
    with pytest.raises(TypeError, match="_extra_state without pickle"):
        mxquant.save(model, tmp_path / "a")


def test_version_1_opens_for_good():
    """The fixture must never be written again. Its values were chosen so that each format holds them exactly."""
    row = torch.tensor([0.5, 1, -1.5, 6, 0, 3] + [0] * 26 + [-24, 2] + [0] * 6)
    matrix = torch.stack([row, row / 4])
    expected = {
        **dict.fromkeys(("mxfp4", "tied", "fp6", "mxfp8", "w4a8"), matrix),
        "columns": matrix.t().bfloat16(),
        "experts": torch.stack([matrix.t(), -matrix.t()]).half(),
        "int8": matrix,
        "e3m0": torch.tensor([[16, 0.25, -2]]),
        "nvfp4": matrix * 7,
        "reciprocal": matrix * 7,
        "rows": matrix,
        "hadamard": torch.full((1, 16), 1.5),
        "dense": torch.arange(3.0),
    }
    model = holding(**{name: torch.empty(t.shape, device="meta") for name, t in expected.items()})
    model.register_buffer("table", torch.empty(2, dtype=torch.int64, device="meta"), persistent=False)
    model.counting = on_meta(lambda: Counting(1, 1, bias=False))
    mxquant.load(model, FIXTURE)
    for name, values in expected.items():
        assert isinstance(model[name], MXTensor) == (name != "dense")
        torch.testing.assert_close(model[name] if name == "dense" else model[name].dequantize(), values, rtol=0, atol=0)
    assert model["tied"] is model["mxfp4"]
    assert model["w4a8"].activations.spec == "fp8_e4m3/32/e8m0/even"
    assert model["reciprocal"].format.reciprocal
    assert (model.table.tolist(), model.counting.count) == ([7, 9], {"steps": 3})


def manifest_of(file):
    with safe_open(file, "pt") as handle:
        return json.loads(handle.metadata()["mxquant"])


def test_the_layout_is_as_documented(tmp_path):
    weight = MXTensor.from_hp(torch.tensor([[0.5], [1], [-1.5], [6]]), axis=0)
    mxquant.save(holding(a=weight, b=weight), tmp_path / "a")
    record = {"format": "fp4_e2m1/32/e8m0/floor", "shape": [4, 1], "axis": 0, "dtype": "float32", "activations": None}
    sections = {"packed": {"a": record}, "ties": {"b": "a"}, "transient": [], "extra_state": {}}
    assert manifest_of(tmp_path / "a") == {"version": 1, **sections}
    tensors = {name: tensor.tolist() for name, tensor in load_file(tmp_path / "a").items()}
    assert tensors == {"a": [[[0x21, 0x7B] + [0] * 14]], "a.scale": [[127]]}


def assert_refused(file, message, model=None):
    model = model or Net()
    before, parameters = snapshot(model), [id(p) for p in model.parameters()]
    with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
        mxquant.load(model, file)
    assert snapshot(model) == before and [id(p) for p in model.parameters()] == parameters


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: (2**60).to_bytes(8, "little") + data[8:], "header too large"),
        (lambda data: data.replace(b'"shape":[72]', b'"shape":[99]'), "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_files(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(file, message)


def up(**changes):
    return lambda tensors, manifest: manifest["packed"]["up.weight"].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, m: m.update(version=2, packed="new"), "version 2 is newer.*upgrade mxquant"),
        (lambda t, m: m.update(version="1"), "'version' must be an integer"),
        (lambda t, m: m.update(packed=[]), "'packed' must be an object"),
        (lambda t, m: m["packed"].update({"up.weight": 3}), "up.weight: expected an object"),
        (lambda t, m: m["ties"].update({"lm_head.weight": "lm_head.weight"}), "not stored"),
        (lambda t, m: m["ties"].update({"up.bias": "down.bias"}), "both stored and tied"),
        (up(shape=[72, 2**50]), r"up.weight is torch.uint8 \[72, 2, 16\], but should be"),
        (up(shape=[72, 10**40]), "impossible"),
        (up(shape=[72, -64]), "impossible"),
        (up(shape=[72, 63]), r"shape \[72, 63\], but the model's has \[72, 64\]"),
        (up(axis=2), "impossible"),
        (up(format="fp3_e1m1/32/e8m0/even"), "'fp3_e1m1' is not supported"),
        (up(format="fp4_e2m1/32/e8m0/even/sparse"), "not a format that this release knows"),
        (up(activations="fp8"), "not a format that this release knows"),
        (up(activations="fp8_e4m3/16/e8m0/even"), "do not line up"),
        (up(dtype="int8"), "dtype='int8' is not supported"),
        (lambda t, m: t.pop("up.weight.scale"), "up.weight.scale is missing"),
        (lambda t, m: t.update({"up.weight.scale": torch.ones(72, 2)}), "should be torch.uint8"),
        (lambda t, m: t.pop("norm.running_var"), "lacks the model's norm.running_var"),
        (lambda t, m: t.update(other=torch.ones(1)), "no place for other"),
        (lambda t, m: t.update({"up.bias": torch.ones(72, dtype=torch.int32)}), "holds torch.int32"),
    ],
)
def test_inconsistent_files(file, change, message):
    tensors, manifest = copy.deepcopy(load_file(file)), manifest_of(file)
    change(tensors, manifest)
    save_file(tensors, file, {"mxquant": json.dumps(manifest)})
    assert_refused(file, message)


def test_other_files_and_other_models(file):
    assert_refused(file, r"up.weight has shape \[72, 64\], but the model's has \[80, 64\]", Net(80))
    save_file({"a": torch.ones(1)}, file)
    assert_refused(file, "mxquant did not write it")
    save_file({"a": torch.ones(1)}, file, {"mxquant": "[" * 10**5})
    assert_refused(file, "not valid JSON")
    with pytest.raises(FileNotFoundError, match="absent"):
        mxquant.load(Net(), file.with_name("absent"))
    with pytest.raises(TypeError, match="Module, not str"):
        mxquant.load(str(file), Net())


def test_an_interrupted_save_leaves_the_earlier_file(file, monkeypatch):
    def interrupted(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    before = file.read_bytes()
    monkeypatch.setattr(checkpoint.stored, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mxquant.save(Net(), file)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_permissions_and_links(file):
    (plain := file.with_name("plain")).touch()
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o640)
    os.symlink(file, link := file.with_name("link"))
    mxquant.save(Net(), link)
    assert link.is_symlink() and stat.S_IMODE(file.stat().st_mode) == 0o640 and not manifest_of(file)["packed"]


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(TypeError, match=r"embed\.weight: it is on the meta device"):
        mxquant.save(on_meta(Net), tmp_path / "a")
    with pytest.raises(TypeError, match=r"cannot save a: .*sparse"):
        mxquant.save(holding(a=torch.eye(2).to_sparse()), tmp_path / "a")
    with pytest.raises(IsADirectoryError, match="give the name of a file"):
        mxquant.save(Net(), tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        mxquant.save(Net(), tmp_path / "absent" / "a")
    assert list(tmp_path.iterdir()) == []


def test_a_compiled_model_has_the_same_checkpoint(tmp_path):
    quantize_(model := Net(), MXConfig())
    mxquant.save(torch.compile(model, backend="eager"), tmp_path / "file")
    plain, compiled = Net(), Net()
    mxquant.load(plain, tmp_path / "file")
    mxquant.load(torch.compile(compiled, backend="eager"), tmp_path / "file")
    assert snapshot(plain) == snapshot(compiled) == snapshot(model)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt, "kill"])
def test_a_failure_at_each_file_operation_leaves_one_whole_file(file, tmp_path_factory, error):
    old, model = file.read_bytes(), Net()
    save = functools.partial(mxquant.save, model, file)
    if error == "kill":
        copies = killed_copies(save, file.parent, tmp_path_factory.mktemp("killed"))
        found = {(folder / file.name).read_bytes() for folder in copies}
    else:
        found = set()
        for _ in failing_runs(save, error):
            found.add(file.read_bytes())
            file.write_bytes(old)
    assert found == {old, file.read_bytes()} and len(found) == 2


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model, file = Net(), tmp_path_factory.mktemp("mixed") / "net.safetensors"
    quantize_(model.up, MXConfig(round_scales_to_power_of_2=False))
    quantize_(model.down, MXConfig(activation_dtype="fp8_e4m3"))
    mxquant.save(model, file)
    return file


def test_an_offloaded_model_is_refused_since_it_would_keep_its_old_weights(oracle, tmp_path):
    accelerate, saved, model = oracle("accelerate"), Net(), Net()
    mxquant.save(saved, file := tmp_path / "net.safetensors")
    before = accelerate.cpu_offload(model, torch.device("cpu"))()
    with pytest.raises(ValueError, match="remove_hook_from_submodules"):
        mxquant.load(model, file)
    assert torch.equal(model(), before)
    accelerate.hooks.remove_hook_from_submodules(model)
    mxquant.load(model, file)
    assert torch.equal(model(), saved())


@seeded(50)
@given(data=st.data())
def test_a_mutated_manifest_loads_or_is_refused_whole(mixed, data):
    file, model = mixed.with_name("mutated"), Net()
    save_file(load_file(mixed), file, {"mxquant": json.dumps(data.draw(mutated(manifest_of(mixed))))})
    before = snapshot(model)
    try:
        mxquant.load(model, file)
    except ValueError as error:
        assert str(file) in str(error) and snapshot(model) == before
    else:
        assert model().shape == (10, 10)
