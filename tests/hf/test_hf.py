"""Loading and saving transformers models: streaming, the plugin, and folders that are odd or damaged."""

import copy
import importlib
import json
import pickle
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import contents, edit_json, logits, packed, snapshot, tiny

from mxquant import Float8Config, MXConfig, dequantize_, quantize_

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def original(hf, tmp_path_factory):
    """A dense checkpoint in shards, and the model that MXConfig() makes of it."""
    folder, model = tmp_path_factory.mktemp("dense"), tiny()
    model.generation_config.repetition_penalty = 1.25
    model.save_pretrained(folder, max_shard_size="60KB")
    quantize_(model, MXConfig())
    return folder, model


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", Float8Config(quantize_activations=True)),
        ("llama", MXConfig(hadamard=True)),
        *((kind, MXConfig()) for kind in ("gpt2", "vit", "mixtral", "gpt_oss")),
    ],
)
def test_quantizing_while_loading_equals_quantizing_afterwards(hf, tmp_path, kind, config):
    model = tiny(kind)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    summary = quantize_(model, config)
    streamed = hf.load(tmp_path, config)
    plugged = type(model).from_pretrained(tmp_path, quantization_config=config, use_kernels=False)
    for loaded in streamed, plugged:
        assert type(loaded) is type(model) and snapshot(loaded) == snapshot(model)
        assert torch.equal(logits(loaded), logits(model))
        assert loaded.hf_quantizer.summary == summary
        assert not any(weight.requires_grad for weight in packed(loaded).values())


def test_from_pretrained_takes_a_formats_name(hf, original):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(original[0], quantization_config="nvfp4")
    assert packed(model) and snapshot(model) == snapshot(hf.load(original[0], "nvfp4"))
    assert model.config.to_dict()["quantization_config"]["quant_method"] == "mxquant"
    with pytest.raises(ValueError, match=r"quantization_config.*nvfp5"):
        AutoModelForCausalLM.from_pretrained(original[0], quantization_config="nvfp5")


def test_one_dense_weight_at_a_time(hf, original, monkeypatch):
    from mxquant.checkpoint.stored import Stored

    read, alive, most = Stored.__getitem__, [], []

    def counting(self, index):
        tensor = read(self, index)
        if tensor.dim() == 2 and len(tensor) != 96:  # the embedding stays
            alive.append(weakref.ref(tensor))
            most.append(sum(reference() is not None for reference in alive))
        return tensor

    monkeypatch.setattr(Stored, "__getitem__", counting)
    hf.load(original[0], MXConfig())
    assert most == [1] * 14


def test_arguments_reach_transformers(hf, original):
    model, info = hf.load(
        original[0].parent,
        MXConfig(),
        subfolder=original[0].name,
        dtype=torch.float32,
        attn_implementation="eager",
        use_cache=False,
        device_map="cpu",
        output_loading_info=True,
    )
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.repetition_penalty == 1.25 and not any(info.values())
    assert model.name_or_path == model.config.name_or_path == str(original[0].parent)


def test_without_a_config_a_dense_model_is_an_ordinary_one(hf, original, tmp_path):
    model = hf.load(original[0])
    assert snapshot(model) == snapshot(tiny())
    assert not hasattr(model, "hf_quantizer") and "quantization_config" not in model.config.to_dict()
    hf.save(model.float(), tmp_path)
    assert snapshot(type(model).from_pretrained(tmp_path, use_kernels=False)) == snapshot(model)


def test_the_model_can_be_copied_pickled_saved_and_dequantized(hf, original, tmp_path):
    model = hf.load(original[0], MXConfig())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert snapshot(twin) == snapshot(model)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
    import transformers

    base = transformers.AutoModel.from_pretrained(tmp_path, use_kernels=False)
    assert snapshot(base) == snapshot(model.model)
    assert not packed(model.dequantize()) and not hasattr(model.config, "quantization_config")


def test_a_new_head_beside_quantized_layers(hf, tmp_path):
    tiny("vit").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"classifier.bias has shape \[8\]"):
        hf.load(tmp_path, MXConfig(), num_labels=3)
    model = hf.load(tmp_path, MXConfig(), num_labels=3, ignore_mismatched_sizes=True)
    assert logits(model).shape == (2, 3) and model.classifier.weight.requires_grad and len(packed(model)) == 6


def test_packed_weights_are_not_quantized_twice(hf, original, tmp_path):
    hf.save(original[1], tmp_path)
    with pytest.warns(UserWarning, match="packed as fp4_e2m1/32/e8m0/even; they stay so"):
        assert snapshot(hf.load(tmp_path, Float8Config())) == snapshot(original[1])


def test_pickled_weights(hf, original, tmp_path):
    shutil.copy(original[0] / "config.json", tmp_path)
    torch.save(tiny().state_dict(), tmp_path / "pytorch_model.bin")
    assert snapshot(hf.load(tmp_path, MXConfig())) == snapshot(original[1])
    torch.save({"a": shutil.Error()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin .* holds more than tensors"):
        hf.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(hf, original, folder, encoding):
    for file in folder.glob("*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    model = hf.load(folder, MXConfig())
    assert snapshot(model) == snapshot(original[1]) and model.generation_config.repetition_penalty == 1.25


def test_json_as_other_tools_write_it(hf, original, folder):
    def older(record):
        record.update(torch_dtype=record.pop("dtype"), quantization_config=None, architectures=["LLaMAForCausalLM"])

        record.update(vocab_size=96.0, hidden_size=64.0, initializer_range=1)

    def bare(record):
        del record["metadata"]
        record["weight_map"] = {name: f".\\{file}" for name, file in record["weight_map"].items()}

    edit_json(folder / "config.json", older)
    edit_json(folder / INDEX, bare)
    assert snapshot(hf.load(folder, MXConfig())) == snapshot(original[1])


def test_the_index_decides_between_two_copies_of_a_tensor(hf, original, folder):
    name = "model.norm.weight"
    for file in "a.safetensors", "z.safetensors":
        save_file({name: torch.zeros(64), f"unused.{file}": torch.zeros(1)}, folder / file)
        edit_json(folder / INDEX, lambda record, file=file: record["weight_map"].update({f"unused.{file}": file}))
    assert snapshot(hf.load(folder, MXConfig())) == snapshot(original[1])


def in_config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda record: record.update(changes))


def shard_named(name):
    return lambda folder: edit_json(folder / INDEX, lambda record: record["weight_map"].update(extra=name))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda f: shard(f).unlink(), FileNotFoundError, r"index.json lists shards that are missing: model-00002"),
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-9]), ValueError, r"model-00002.* is truncated"),
        (lambda f: (f / INDEX).unlink(), FileNotFoundError, "has no weights"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {"a": '), ValueError, "index.json: not valid JSON"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {}}'), ValueError, "index.json: 'weight_map' is empty"),
        (lambda f: (f / "config.json").unlink(), FileNotFoundError, "has no config.json"),
        (lambda f: (f / "config.json").write_text("[]"), ValueError, "config.json: expected a JSON object"),
        (shard_named(7), ValueError, "index.json: 'extra' must be a string"),
        (shard_named("../other.safetensors"), ValueError, "index.json: .* leads outside"),
        (shard_named("a\\..\\..\\other.safetensors"), ValueError, "index.json: .* leads outside"),
        (shard_named("C:other.safetensors"), ValueError, "index.json: .* leads outside"),
        (lambda f: shard_named(str(shard(f)))(f), ValueError, "index.json: .* leads outside"),
        (in_config(transformers_weights="../model.safetensors"), ValueError, "config.json: .* leads outside"),
        (in_config(intermediate_size=96), ValueError, r"safetensors: .*down_proj.weight has shape \[64, 128\].*96"),
        (in_config(vocab_size=2**40), ValueError, r"safetensors: model.embed_tokens.weight has shape \[96, 64\]"),
        (in_config(vocab_size=10**30), ValueError, "config.json: .*Overflow"),
        (in_config(hidden_size=2**40, intermediate_size=2**40), ValueError, "config.json: .*overflow"),
        (in_config(intermediate_size=-1), ValueError, "config.json: .*negative"),
        (in_config(num_hidden_layers=10**9), ValueError, "config.json: num_hidden_layers is 1000000000"),
        (in_config(num_hidden_layers=3), ValueError, "index.json lacks weights .*model.layers.2"),
        (in_config(hidden_size="wide"), ValueError, "(?s)config.json: .*hidden_size"),
        (in_config(model_type="llama9"), ValueError, "config.json: .*llama9"),
    ],
)
def test_damaged_folders(hf, folder, damage, error, message):
    damage(folder)
    with pytest.raises(error, match=message):
        hf.load(folder, MXConfig())


def test_absurd_experts_are_not_allocated(hf, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    for size, message in (2**30, "lacks weights .*experts"), (96, r"down_proj comes to shape \[12, 64, 128\]"):
        in_config(intermediate_size=size)(tmp_path)
        with pytest.raises(ValueError, match=message):
            hf.load(tmp_path, MXConfig())


def test_an_old_transformers_is_named(hf, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.9.0.dev0")
    with pytest.raises(ImportError, match=r"needs transformers 5.27 or later, not 5.9.0"):
        importlib.reload(hf.supported_versions)


def test_bad_arguments(hf, original, tmp_path):
    with pytest.raises(TypeError, match="config must be an MXConfig"):
        hf.load(original[0], 4)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        hf.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent is not a folder, and the Hub"):
        hf.load("absent", local_files_only=True)
    with pytest.raises(ValueError, match="provide an `offload_folder`"):
        hf.load(original[0], MXConfig(), device_map={"": "disk"})
    with pytest.raises(NotADirectoryError, match="give the folder"):
        hf.load(shard(original[0]))
    with pytest.raises(TypeError, match=r"mxquant\.save takes any module"):
        hf.save(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(ValueError, match="no packed weights"):
        hf.save(tiny(), tmp_path, "mxquant")


def test_a_models_own_code_runs_only_when_asked(hf, original, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (folder / "custom.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig): model_type = 'custom'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    in_config(auto_map=code, attn_implementation="./custom-kernel")(folder)
    with pytest.warns(UserWarning, match="ignoring attn_implementation"):
        assert type(hf.load(folder)).__name__ == "LlamaForCausalLM"
    in_config(model_type="custom", architectures=["Model"], attn_implementation=None)(folder)
    with pytest.raises(ValueError, match="pass trust_remote_code=True"):
        hf.load(folder)
    assert not (tmp_path / "ran").exists()

    model = hf.load(folder, MXConfig(), trust_remote_code=True)
    assert type(model).__name__ == "Model" and snapshot(model) == snapshot(original[1])
    hf.save(model, tmp_path / "out")
    assert snapshot(hf.load(tmp_path / "out", trust_remote_code=True)) == snapshot(model)


def test_saving_in_shards_over_an_earlier_model(hf, original, folder, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setattr("mxquant.hf.models.saving._SHARD_BYTES", 30_000)
    hf.save(hf.load(original[0], MXConfig()), folder, "mxquant")
    shards = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    assert len(shards) == 2 and set(contents(folder)) == {
        *shards,
        INDEX,
        "config.json",
        "generation_config.json",
        "notes.txt",
    }
    assert snapshot(hf.load(folder)) == snapshot(original[1])
    loaded = type(original[1]).from_pretrained(folder, use_kernels=False)
    assert snapshot(loaded) == snapshot(original[1])


def test_a_failed_save_changes_nothing(hf, original, folder, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    before, config = contents(folder), original[1].config.to_dict()
    monkeypatch.setattr(type(original[1].config), "save_pretrained", fail)
    for target in folder, folder.with_name("new"):
        with pytest.raises(OSError, match="No space"):
            hf.save(original[1], target)
    assert contents(folder) == before and list(folder.parent.iterdir()) == [folder]
    assert original[1].config.to_dict() == config


@pytest.mark.slow
def test_a_model_from_the_hub(hf, tmp_path):
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    quantize_(expected := AutoModelForCausalLM.from_pretrained(name, use_kernels=False), MXConfig())
    hf.save(hf.load(name, MXConfig()), tmp_path)
    model = hf.load(tmp_path)
    assert len(packed(model)) == 210 and torch.equal(logits(model), logits(expected))
    assert model.generation_config.eos_token_id == expected.generation_config.eos_token_id


@pytest.mark.parametrize("kind", ["llama", "mixtral", "vit"])
def test_save_pretrained_after_quantizing_in_place(hf, tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path / "dense")
    model = type(tiny(kind)).from_pretrained(tmp_path / "dense", use_kernels=False)
    quantize_(model, MXConfig())
    assert not hasattr(model.config, "quantization_config")  # which a dense model may share
    hf.save(model.float().bfloat16(), tmp_path / "before")
    model.save_pretrained(tmp_path / "packed")
    assert snapshot(hf.load(tmp_path / "packed")) == snapshot(model)
    hf.save(torch.compile(model, backend="eager"), tmp_path / "after")
    assert contents(tmp_path / "after") == contents(tmp_path / "before")


@pytest.mark.parametrize("how", ["in place", "loaded"])
def test_a_dequantized_model_is_an_ordinary_one(hf, tmp_path, how):
    (model := tiny("mixtral")).save_pretrained(tmp_path / "dense")
    if how == "loaded":
        model = hf.load(tmp_path / "dense")
    quantize_(model, MXConfig())
    model.save_pretrained(tmp_path / "packed")
    if how == "loaded":
        model = hf.load(tmp_path / "packed")
    dequantize_(model)
    model.float().save_pretrained(tmp_path / "again")
    assert "quantization_config" not in json.loads((tmp_path / "again" / "config.json").read_text())
    names = [load_file(tmp_path / folder / "model.safetensors").keys() for folder in ("dense", "again")]
    assert names[0] == names[1]


def test_savers_that_cannot_hold_packed_weights_name_those_that_can(hf, tmp_path):
    quantize_((model := tiny()).model.layers, MXConfig())
    for save in model.save_pretrained, lambda folder: save_file(model.model.state_dict(), folder / "file"):
        with pytest.raises(TypeError, match=r"mxquant\.save or mxquant\.hf\.save"):
            save(tmp_path)


def test_a_model_that_torchaoconfig_loaded(hf, original, oracle, tmp_path):
    def load(config):
        options = oracle("transformers").TorchAoConfig(config)
        return type(original[1]).from_pretrained(original[0], quantization_config=options)

    model = load(MXConfig())
    with pytest.raises(AttributeError, match=r"TorchAoConfig.*mxquant\.hf\.save\(model, folder\)"):
        model.save_pretrained(tmp_path)
    assert not contents(tmp_path) and not hasattr(next(iter(packed(model).values())), "tensor_data_names")
    hf.save(model, tmp_path / "packed")
    assert snapshot(hf.load(tmp_path / "packed")) == snapshot(original[1])

    # Once mxquant has changed the weights, the model is like any other.
    for change in lambda model: quantize_(model, MXConfig()), dequantize_:
        change(model := load(MXConfig()))
        model.save_pretrained(tmp_path / "changed")
        assert snapshot(hf.load(tmp_path / "changed")) == snapshot(model)
    assert "quantization_config" not in json.loads((tmp_path / "changed" / "config.json").read_text())

    dequantize_(model := load(oracle("torchao.quantization").Int8WeightOnlyConfig()))
    assert model.hf_quantizer.quantization_config.quant_method == "torchao"
