"""What a user saved with release 5a32b0d still opens, and gives the same results. make_5a32b0d.py wrote the files."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from release_checks import assert_fields, assert_open_alone, saved_again
from release_records import X, ddp_step, describe_model, describe_state, encoded, fields, mlp
from safetensors.torch import load_file
from tiny_models import logits

from mxquant import Float8Config, MXConfig, MXTensor, MXTrainingConfig, comm, compare, gptq_, quantize_

V1 = Path(__file__).parent / "5a32b0d"
EXPECTED = json.loads((V1 / "expected.json").read_text())
OUTPUTS = load_file(V1 / "outputs.safetensors")

CONFIGS = {"mx_config": MXConfig, "float8_config": Float8Config, "training_config": MXTrainingConfig}
RESULTS = {
    "summary": lambda: quantize_(mlp(), MXConfig()),
    "gptq_summary": lambda: gptq_(mlp(), MXConfig(), [X]),
    "training_summary": lambda: quantize_(mlp(), MXTrainingConfig()),
    "report": lambda: compare(mlp(), opened("packed_model"), [X]),
}
OBJECTS = [*CONFIGS, *RESULTS, "codecs", "context"]
HF_MODELS = ["hf_in_place", "hf_loaded", "hf_loaded_experts", "hf_from_pretrained"]
OUR_FOLDERS = ["mxquant_folder", "save_pretrained_folder"]
FOLDERS = [*OUR_FOLDERS, "gpt_oss_folder", *(f"compressed_tensors_{name}" for name in ("mxfp4", "nvfp4", "fp8"))]


def opened(name):
    return torch.load(V1 / f"{name}.pt", weights_only=False)


def assert_output(output, name):
    """The stored result and today's each round activations to 16 bits, which moves a value by up to 1e-4."""
    torch.testing.assert_close(output.detach().float(), OUTPUTS[name], rtol=1e-3, atol=2e-4)


def assert_transformers_model(model, name):
    assert describe_model(model) == EXPECTED[name]
    assert_output(logits(model), name)


def assert_objects(values, name):
    assert_fields(fields(values), [record["fields"] for record in EXPECTED[name]])
    for value, record in zip(values, EXPECTED[name], strict=True):
        if name in RESULTS:
            assert repr(value) == record["repr"]
        else:  # A dataclass's repr grows with its fields.
            assert repr(value).startswith(record["repr"].rstrip(")"))


@pytest.mark.parametrize("name", OBJECTS)
def test_objects_open_and_save_again(name):
    assert_objects(values := opened(name), name)
    assert saved_again(values) == values


@pytest.mark.parametrize("name", [*CONFIGS, *RESULTS])
def test_objects_open_with_weights_only_once_their_classes_are_allowed(name):
    """torch allows a class under its `__module__`, so this fails if a class moves and takes its new name."""
    if name in CONFIGS:
        classes = [CONFIGS[name], MXConfig]
    else:
        result = RESULTS[name]()
        classes = [type(result), *map(type, getattr(result, "layers", ()))]
    with torch.serialization.safe_globals(classes):
        values = torch.load(V1 / f"{name}.pt", weights_only=True)
    assert {type(value) for value in values} == {classes[0]}
    assert_objects(values, name)


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_open_from_torchaos_json_and_still_quantize(name):
    from torchao.core.config import config_from_dict

    configs = [config_from_dict(record) for record in json.loads((V1 / "configs.json").read_text())[name]]
    assert configs == opened(name)
    for config in opened(name):
        assert len(quantize_(mlp(), config).quantized) == 3


def test_codecs_give_the_same_bytes():
    assert [encoded(codec) for codec in opened("codecs")] == EXPECTED["encoded"]


def test_a_packed_model():
    for model in opened("packed_model"), saved_again(opened("packed_model")):
        assert describe_model(model) == EXPECTED["packed_model"]
        assert_output(model(X), "packed_model")


def test_a_training_model_trains_and_can_be_packed():
    for model in opened("training_model"), saved_again(opened("training_model")):
        assert describe_model(model) == EXPECTED["training_model"]
        (output := model(X)).backward(X[:, :8])
        assert_output(output, "training_model")
        assert_output(model[4].weight.grad, "training_gradient")
        quantize_(model, MXConfig())
        assert type(model[0]) is torch.nn.Linear
        assert_output(model(X), "training_model")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["dcp_whole", "dcp_sharded"])
def test_distributed_checkpoints(name):
    model = mlp()
    configs = MXConfig(), MXConfig(round_scales_to_power_of_2=False), Float8Config()
    for layer, config in zip(model[::2], configs, strict=True):
        quantize_(layer, config)
    dcp.load(model.state_dict(), checkpoint_id=V1 / name, no_dist=True)
    assert describe_model(model) == EXPECTED["packed_model"]


@pytest.mark.skipif(torch.__version__ < EXPECTED["versions"]["torch"], reason="a later torch wrote these programs")
@pytest.mark.parametrize("name", ["exported", "exported_ops"])
def test_exported_programs(name):
    assert_output(torch.export.load(V1 / f"{name}.pt2").module()(X), "packed_model")


def hook_record(rank):
    return json.loads((V1 / f"hook_{rank}.json").read_text())


def test_a_pickled_hook_state():
    for state in opened("hook_state"), saved_again(opened("hook_state")):
        assert describe_state(state.state_dict()) == hook_record(0)["residuals"]


def resume_ddp(rank, size):
    model = saved_again(opened("ddp_model"))
    state = comm.register_ddp_hook(model, comm.MXCodec())
    state.load_state_dict(torch.load(V1 / f"hook_residuals_{rank}.pt", weights_only=True))
    assert describe_state(state.state_dict()) == hook_record(rank)["residuals"]
    assert ddp_step(model, rank) == hook_record(rank)["next_gradients"]


@pytest.mark.processes
def test_a_ddp_run_resumes_exactly():
    run_ranks(resume_ddp, 2)


@pytest.mark.parametrize("name", FOLDERS)
def test_folders(hf, name):
    assert_transformers_model(hf.load(V1 / name), name)


@pytest.mark.parametrize("name", OUR_FOLDERS)
def test_from_pretrained_opens_our_folders(hf, oracle, name):
    model = oracle("transformers").AutoModelForCausalLM.from_pretrained(V1 / name, use_kernels=False)
    assert_transformers_model(model, name)


@pytest.mark.parametrize("name", HF_MODELS)
def test_whole_transformers_models_open_and_save_again(hf, name, tmp_path):
    assert_transformers_model(model := opened(name), name)
    assert_transformers_model(saved_again(model), name)
    hf.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_output(logits(hf.load(tmp_path / "ours")), name)  # Other tools' formats do not keep the scale rule's name.
    assert_transformers_model(hf.load(tmp_path / "theirs"), name)


def test_a_peft_model_opens_saves_and_merges(hf, oracle, tmp_path):
    oracle("peft")
    assert_transformers_model(model := opened("peft_model"), "peft_model")
    assert_transformers_model(saved_again(model), "peft_model")
    model.save_pretrained(tmp_path, save_embedding_layers=False)  # The default would look for the base on the Hub.
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert isinstance(model.merge_and_unload().model.layers[0].mlp.down_proj.weight, MXTensor)


@pytest.mark.processes
def test_pickles_open_in_a_new_process_after_importing_mxquant_alone(request, tmp_path):
    hf_names = HF_MODELS if importlib.util.find_spec("transformers") else []
    assert_open_alone(V1, [*OBJECTS, "hook_state", "packed_model", "training_model", *hf_names], tmp_path)
    for name in hf_names:
        assert_transformers_model(request.getfixturevalue("hf").load(tmp_path / name), name)
