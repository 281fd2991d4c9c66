"""What must survive beside the weights: tensors that transformers does not load, other files, and float32 modules."""

import copy
import json
import shutil

import pytest
import torch
from file_faults import visible
from helpers import relative_error
from safetensors.torch import load_file, save_file
from servers import SGLang
from tiny_models import logits, snapshot, tiny

from mxquant import Float8Config, MXConfig, cli, dequantize_, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)
DRAFT = {
    "mtp.fc.weight": torch.linspace(-1, 1, 64 * 128).view(64, 128),  # in another dtype than the model's
    "mtp.norm.weight": torch.ones(64).bfloat16(),
    **{f"mtp.layers.0.self_attn.{n}_proj.weight": torch.full((64, 64), i).bfloat16() for i, n in enumerate("qkv")},
    "model.layers.2.eh_proj.weight": torch.eye(64).bfloat16(),  # where DeepSeek and GLM keep theirs
}


def run(*arguments):
    return cli.main(["quantize", "--elem-dtype", "fp4_e2m1", *map(str, arguments)])


def stored(folder):
    return load_file(folder / "model.safetensors")


def assert_has_draft(folder):
    found = stored(folder)
    torch.testing.assert_close({name: found.get(name) for name in DRAFT}, DRAFT, rtol=0, atol=0)
    assert not any("inv_freq" in name for name in found)


@pytest.fixture
def source(hf, tmp_path):
    tiny().save_pretrained(folder := tmp_path / "source")
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    save_file(stored(folder) | DRAFT | stale, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("format", ["compressed-tensors", "mxquant"])
def test_the_command_keeps_draft_weights(hf, source, tmp_path, format):
    assert run(source, tmp_path / "out", "--nvfp4", "--format", format) == 0
    assert_has_draft(tmp_path / "out")
    hf.save(hf.load(tmp_path / "out"), tmp_path / "again", format)
    assert visible(tmp_path / "again") == visible(tmp_path / "out")
    if format != "mxquant":
        served = SGLang.load(tmp_path / "out")
        assert all(torch.equal(served[n.removesuffix(".weight")], t.float()) for n, t in DRAFT.items() if t.dim() == 2)


def test_draft_weights_follow_a_model_however_it_was_loaded(hf, source, tmp_path):
    loaded, stock = hf.load(source, MXConfig()), type(tiny()).from_pretrained(source)
    quantize_(stock, MXConfig())
    for model in stock, copy.deepcopy(loaded):
        hf.save(model, tmp_path / "out")
        assert_has_draft(tmp_path / "out")
    shutil.rmtree(source)
    hf.save(loaded, tmp_path / "packed")
    dequantize_(loaded)
    hf.save(loaded, tmp_path / "dense")
    assert_has_draft(tmp_path / "packed")
    assert_has_draft(tmp_path / "dense")


def test_a_part_of_a_checkpoint_is_saved_without_the_rest(hf, oracle, source, tmp_path):
    quantize_(body := oracle("transformers").AutoModel.from_pretrained(source), MXConfig())
    for model in body, hf.load(source, MXConfig(), num_hidden_layers=1):
        hf.save(model, tmp_path / "out", "mxquant")
        assert {name.removesuffix(".scale") for name in stored(tmp_path / "out")} <= model.state_dict().keys()


STEPS = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]
PIPELINE = {
    "modules.json": json.dumps(STEPS),
    "sentence_bert_config.json": '{"max_seq_length": 8}',
    "1_Pooling/config.json": "mean",
    "2_Dense/model.safetensors": "a step's own weights",
}
KEPT = ["LICENSE", "README.md", "tokenization_own.py", "own.tiktoken", "additional_chat_templates/tools.jinja"]
KEPT += ["sparse_linear.pt", "speech_tokenizer/model.safetensors"]
DROPPED = ["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "checkpoint-5/model.safetensors", "optimizer.pt"]
DROPPED += ["original/consolidated.00.pth", "original/params.json", ".env", ".git/HEAD", "recipe.yaml"]


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def beside(folder):
    model = "config.json", "generation_config.json", "model.safetensors"
    return {name: data.decode() for name, data in visible(folder).items() if name not in model}


def test_the_command_copies_the_files_beside_the_model(source, tmp_path, capsys):
    fill(source, PIPELINE | dict.fromkeys(KEPT + DROPPED, "new"))
    with (source / "corpus.jsonl").open("wb") as corpus:
        corpus.truncate(2 * 10**8)
    out = tmp_path / "out"
    assert run(source, out) == 0
    assert beside(out) == PIPELINE | dict.fromkeys(KEPT, "new")
    left = ".env, checkpoint-5, corpus.jsonl, onnx, optimizer.pt, original, pytorch_model.bin, recipe.yaml, tf_model.h5"
    assert f"Not copied: {left}\n" in capsys.readouterr().out

    mine = {"README.md": "mine", "1_Pooling/notes": "mine"}
    fill(out, {**mine, "1_Pooling/config.json": "old", "additional_chat_templates/old.jinja": "old"})
    assert run(source, out, "--overwrite") == 0
    assert beside(out) == PIPELINE | dict.fromkeys(KEPT, "new") | mine

    tiny().save_pretrained(tmp_path / "plain")
    assert run(tmp_path / "plain", out, "--overwrite") == 0
    assert not {"modules.json", "sentence_bert_config.json"} & beside(out).keys()


def test_saving_brings_the_pooling_unless_the_folder_has_one(hf, source, tmp_path):
    fill(source, PIPELINE)
    hf.save(model := hf.load(source, MXConfig()), tmp_path / "out")
    assert beside(tmp_path / "out") == PIPELINE
    fill(tmp_path / "out", {"1_Pooling/config.json": "max"})
    hf.save(model, tmp_path / "out")
    assert beside(tmp_path / "out") == PIPELINE | {"1_Pooling/config.json": "max"}


@pytest.mark.parametrize(("text", "message"), [("{}", "expected a JSON list"), ('[{"path": 1}]', "must be a string")])
def test_a_damaged_list_of_modules_stops_the_command_before_the_work(source, tmp_path, capsys, text, message):
    fill(source, {"modules.json": text})
    assert run(source, tmp_path / "out") == 1
    printed = capsys.readouterr()
    assert "modules.json" in printed.err and message in printed.err and "Quantized" not in printed.out


def test_nothing_is_copied_from_outside_or_written_through_a_link(source, tmp_path, capsys):
    fill(tmp_path, {"other/config.json": "other"})
    fill(source, {**PIPELINE, "modules.json": json.dumps([*STEPS, {"path": "../other"}])})
    out = tmp_path / "out"
    assert run(source, out) == 0
    assert beside(out).keys() == PIPELINE.keys()
    shutil.rmtree(out / "1_Pooling")
    (out / "1_Pooling").symlink_to(tmp_path / "other")
    assert run(source, out, "--overwrite") == 1
    assert "1_Pooling is a file or a link" in capsys.readouterr().err
    assert (tmp_path / "other" / "config.json").read_text() == "other"


@pytest.mark.slow
def test_an_embedding_model_from_the_hub_keeps_its_pooling(hf, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert run(name, tmp_path / "command") == 0
    hf.save(hf.load(name, MXConfig()), tmp_path / "saved")
    for folder in tmp_path.iterdir():
        files = {name: json.loads(text) for name, text in beside(folder).items() if name.endswith(".json")}
        assert files["modules.json"][-1]["type"].endswith("Normalize")
        assert files["1_Pooling/config.json"]["pooling_mode_mean_tokens"]
        assert files["sentence_bert_config.json"]["max_seq_length"] == 256


@pytest.fixture(scope="module")
def t5(hf, tmp_path_factory):
    """A T5 whose `wo` layers overflow in float16, as those of the published ones do."""
    model = tiny("t5", torch.float32)
    for name, weight in model.named_parameters():
        weight.data *= 1e5 if ".wo." in name else 1
    model.save_pretrained(folder := tmp_path_factory.mktemp("t5"))
    return folder


@pytest.mark.filterwarnings("ignore:config.json asks for float32")
@pytest.mark.parametrize(
    ("config", "skipped", "format"),
    [(MXConfig(), (), None), (NVFP4, "wo", None), (Float8Config(), (), None), (MXConfig(), (), "mxquant")],
)
def test_float32_modules_stay_so(hf, oracle, t5, tmp_path, config, skipped, format):
    oracle("compressed_tensors")
    model = hf.load(t5, config, filter_fn=lambda _, fqn: "layer" in fqn and not fqn.endswith(skipped), dtype=torch.half)
    hf.save(model, tmp_path, format)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
    with torch.compiler.set_stance("force_eager"):
        stock = type(model).from_pretrained(tmp_path)
        assert relative_error(logits(stock), logits(model)) < 0.02
    assert stock.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
