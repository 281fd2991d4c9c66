"""An export is right in each class that opens it, not only in the one that was saved."""

import pytest
import torch
from tiny_models import IDS, edit_json, tiny

from mxquant import Float8Config, MXConfig, dequantize_, quantize_

MXFP4, MXFP8 = MXConfig(), MXConfig(elem_dtype="fp8_e4m3")


@pytest.fixture(scope="module")
def transformers(oracle):
    oracle("compressed_tensors")
    return oracle("transformers")


@pytest.fixture(autouse=True)
def _eager():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # compressed-tensors compiles its decoder.
        yield


def assert_same_hidden_states(opened, model):
    dequantize_(model)
    torch.testing.assert_close(opened.base_model(IDS)[0], model.base_model(IDS)[0])


def test_bare_weights_under_the_config_of_a_language_model(hf, transformers, tmp_path):
    tiny().model.save_pretrained(tmp_path / "dense")
    edit_json(tmp_path / "dense" / "config.json", lambda config: config.update(architectures=["LlamaForCausalLM"]))
    assert (
        hf.save(hf.quantize(tmp_path / "dense", "mxfp4", skip="down_proj"), tmp_path / "out").format
        == "compressed-tensors"
    )
    assert_same_hidden_states(transformers.AutoModel.from_pretrained(tmp_path / "out"), hf.load(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "steps"),
    [
        ("llama", torch.bfloat16, [(MXFP4, "attn.")]),
        ("llama", torch.float32, [(MXFP4, "attn.")]),
        ("llama", torch.bfloat16, [(MXFP8, "attn."), (MXFP4, "down_proj")]),
        ("mixtral", torch.bfloat16, [(MXFP4, "experts")]),
        ("qwen2_moe", torch.bfloat16, [(MXFP8, "attn."), (MXFP4, "experts"), (MXFP4, "expert.")]),
    ],
)
def test_every_class_gets_the_same_decoder(hf, transformers, tmp_path, kind, dtype, steps, is_bare):
    model = tiny(kind, dtype, pad_token_id=0)
    model = model.base_model if is_bare else model
    for config, word in steps:
        quantize_(model, config, lambda _, fqn, word=word: word in fqn)
    assert hf.save(model, tmp_path).format == "compressed-tensors"
    for auto in (
        transformers.AutoModel,
        transformers.AutoModelForCausalLM,
        transformers.AutoModelForSequenceClassification,
    ):
        opened = auto.from_pretrained(tmp_path)
        assert opened(IDS)[0].isfinite().all()
        assert not any(hasattr(head, "weight_scale") for head in opened.children())  # A new head is an ordinary layer.
        assert_same_hidden_states(opened, model)


@pytest.mark.parametrize("config", [MXFP4, Float8Config()])
def test_a_pooler_that_the_checkpoint_lacks_is_dense(hf, transformers, tmp_path, config):
    sizes = dict(vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertForMaskedLM._from_config(transformers.BertConfig(**sizes), dtype=torch.bfloat16).eval()
    quantize_(model, config)
    hf.save(model, tmp_path, "compressed-tensors")
    opened = transformers.AutoModel.from_pretrained(tmp_path)
    assert not hasattr(opened.pooler.dense, "weight_scale") and opened(IDS).pooler_output.isfinite().all()
    dequantize_(model)
    torch.testing.assert_close(opened(IDS)[0], model.bert(IDS)[0], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("format", ["gpt-oss", "mxquant"])
def test_the_other_formats_open_as_a_bare_model(hf, transformers, tmp_path, format):
    quantize_(model := tiny("gpt_oss"), MXFP4, lambda _, fqn: fqn.endswith("experts"))
    hf.save(model, tmp_path, format)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if format == "gpt-oss" else {}
    dequantize_(opened := transformers.AutoModel.from_pretrained(tmp_path, use_kernels=False, **options))
    assert_same_hidden_states(opened, model)


def test_a_folder_for_servers_only_is_refused_by_every_class(hf, transformers, tmp_path):
    quantize_(model := tiny("granitemoe"), MXFP4)
    with pytest.warns(UserWarning, match="only servers"):
        hf.save(model, tmp_path, "compressed-tensors")
    with pytest.raises(ValueError, match="transformers would misread this model"):
        transformers.AutoModel.from_pretrained(tmp_path)
