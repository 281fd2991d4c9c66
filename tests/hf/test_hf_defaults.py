"""What `hf.quantize` and the commands choose when the user names no format."""

from types import SimpleNamespace

import pytest
import torch
from family_models import dense_model
from gguf_models import byte_level
from tiny_models import packed, snapshot, tiny

from mxquant import MXConfig, cli, compare, quantize_
from mxquant.formats import format_title

pytestmark = pytest.mark.filterwarnings("error:.*only rounded, since", "error:gptq_ cannot skip")


@pytest.fixture(autouse=True)
def short_samples(hf, monkeypatch):
    """Each new token is a whole call of the model, so the samples are made short."""
    from mxquant.hf.workflow import tokens

    sample = tokens.sample
    monkeypatch.setattr(tokens, "sample", lambda *args: sample(*args[:4], 16))


@pytest.fixture
def source(tmp_path):
    def save(model, tokenizer=True):
        model.save_pretrained(tmp_path / "dense")
        if tokenizer:
            byte_level().save_pretrained(tmp_path / "dense")
        return tmp_path / "dense"

    return save


def formats_of(model, part=""):
    return {format_title(weight.format) for name, weight in packed(model).items() if part in name}


@pytest.mark.parametrize(("out", "head"), [("out", set()), ("out.gguf", {"MXINT8"})])
def test_the_default_is_calibrated_nvfp4(hf, source, tmp_path, capsys, out, head):
    folder, errors = source(dense := dense_model("Qwen3")), []
    for flags in [], ["--no-gptq"]:
        assert cli.main(["quantize", str(folder), str(tmp_path / out), "--overwrite", *flags]) == 0
        printed, model = capsys.readouterr(), hf.load(tmp_path / out)
        assert "Chose NVFP4 for 14 weights" in printed.out and "mxquant format" not in printed.out
        assert ("Calibrating NVFP4 for 14 weights" in printed.err and "--no-gptq" in printed.err) == (not flags)
        assert formats_of(model, "layers") == {"NVFP4"} and formats_of(model, "lm_head") == head
        ids = torch.randint(640, (32, 16), generator=torch.Generator().manual_seed(0))
        errors.append(compare(dense, model, [ids]).kl)
    assert errors[0] < 0.95 * errors[1]


def test_a_named_format_is_only_rounded(hf, source, monkeypatch):
    monkeypatch.delattr("mxquant.hf.workflow.tokens.sample")
    model = hf.quantize(source(dense := tiny()), "mxfp4")
    quantize_(dense, MXConfig())
    assert snapshot(model) == snapshot(dense) and not model.quantization_summary.chosen_formats


@pytest.mark.parametrize(
    ("family", "changes", "mlp"),
    [("Qwen2", {}, {"MXFP4"}), ("Llama", {}, {"MXFP4"}), ("Qwen3", {"intermediate_size": 96}, {"NVFP4", "MXFP4"})],
)
def test_gguf_gets_mxfp4_where_it_cannot_hold_nvfp4(hf, source, tmp_path, family, changes, mlp):
    model = hf.quantize(source(dense_model(family, **changes)), format="gguf", gptq=False)
    assert formats_of(model, "mlp") == mlp and formats_of(model, "q_proj") == {"NVFP4"}
    hf.save(model, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (lambda: dense_model("Mixtral").bfloat16(), "compressed-tensors"),
        (lambda: dense_model("GraniteMoe").bfloat16(), "compressed-tensors"),
        (lambda: dense_model("GptOss").bfloat16(), "gpt-oss"),
        (lambda: tiny("gpt2", vocab_size=640), "mxquant"),
    ],
    ids=["mixtral", "granitemoe", "gpt_oss", "gpt2"],
)
@pytest.mark.filterwarnings("ignore:only servers")
def test_a_folder_is_for_servers_if_they_can_read_the_model(source, tmp_path, capsys, make, written):
    assert cli.main(["quantize", str(source(make())), str(tmp_path / "out"), "--no-gptq"]) == 0
    assert f"in the {written} format" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["Gemma4", "Qwen3_5Moe"])
@pytest.mark.filterwarnings("ignore:Not calibrated.*experts")
def test_a_multimodal_model_is_calibrated_on_text(hf, source, family):
    model = hf.quantize(source(dense_model(family, multimodal=True)))
    assert all("language_model" in name for name in packed(model))
    assert not any("_proj.weight" in name for name in model.quantization_summary.weights.uncalibrated)


def test_a_model_without_a_tokenizer_is_calibrated(hf, source):
    assert not hf.quantize(source(tiny(), tokenizer=False)).quantization_summary.weights.uncalibrated


def test_a_model_that_cannot_write_is_rounded(hf, source, monkeypatch):
    folder = source(dense := tiny(vocab_size=640))
    monkeypatch.setattr(type(dense), "prepare_inputs_for_generation", lambda *args, **kwargs: 1 / 0)
    monkeypatch.setattr("mxquant.hf.workflow.source.fuse_", lambda model: None)
    with pytest.warns(UserWarning, match="only rounded.*division by zero"):
        assert snapshot(hf.quantize(folder)) == snapshot(hf.quantize(folder, gptq=False))
    with pytest.raises(ZeroDivisionError):
        hf.quantize(folder, gptq=True)


def test_a_packed_folder_converts_to_gguf_without_calibration(hf, source, tmp_path):
    hf.save(first := hf.quantize(source(dense_model("Qwen3")), gptq=False), tmp_path / "out")
    second = hf.quantize(tmp_path / "out", format="gguf")
    assert formats_of(second, "lm_head") == {"MXINT8"}
    assert all(torch.equal(weight, second.get_parameter(name)) for name, weight in packed(first).items())


@pytest.mark.parametrize(("layers", "expected"), [(2, "MXINT8"), (100, "MXFP6"), (300, "NVFP4")])
def test_generating_takes_fewer_bits_for_a_larger_model(hf, layers, expected):
    from mxquant.hf.workflow import config_for_generating

    with torch.device("meta"):
        model = tiny(hidden_size=2048, intermediate_size=8192, num_hidden_layers=layers)
    source = SimpleNamespace(empty=lambda: model, checkpoint=SimpleNamespace(is_packed=False))
    assert format_title(config_for_generating(source).weight_format) == expected
    config = config_for_generating(source, "int8")
    assert (format_title(config.weight_format), config.activation_dtype) == (expected.replace("NV", "MX"), "int8")


def test_an_encoder_gets_eight_bits_and_is_calibrated_only_if_asked(hf, oracle, source, capsys):
    transformers = oracle("transformers")
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    folder = source(transformers.BertModel(transformers.BertConfig(vocab_size=640, **sizes)))
    model = hf.quantize(folder)
    assert formats_of(model) == formats_of(model, "word_embeddings") == {"MXINT8"}
    assert not hasattr(model.quantization_summary.weights, "singular")
    assert cli.main(["eval", str(folder), "--bits", "6", "--gptq", "--tokens", "512"]) == 0
    assert "of the built-in text" in capsys.readouterr().out


@pytest.mark.parametrize("template", ["{{ raise_exception('no system message') }}", "{# writes nothing #}"])
def test_a_chat_template_that_refuses_a_question_does_not_stop_calibration(hf, source, template):
    byte_level(chat_template=template).save_pretrained(folder := source(tiny(vocab_size=640)))
    assert not hf.quantize(folder).quantization_summary.weights.uncalibrated


def test_samples_stay_within_a_short_table_of_positions(hf):
    from mxquant.hf.workflow import tokens

    tokenizer = byte_level(chat_template="{{ messages[0].content[:2] }}")  # The prompts then differ in length.
    assert torch.cat(tokens.sample(tiny("gpt2", vocab_size=640, n_positions=16), tokenizer, 256)).shape == (16, 16)


def test_a_model_with_packed_experts_asks_for_a_format_for_the_rest(hf, source, tmp_path):
    hf.save(hf.quantize(source(dense_model("GptOss").bfloat16()), gptq=False), tmp_path / "out", "gpt-oss")
    with pytest.raises(ValueError, match="already quantized; to pack its dense layers too, name a format"):
        hf.quantize(tmp_path / "out", destination=tmp_path / "again")
    assert formats_of(hf.quantize(tmp_path / "out", "mxint8", destination=tmp_path / "again"), "attn") == {"MXINT8"}
