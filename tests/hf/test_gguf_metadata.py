"""What a GGUF file carries besides the weights, as the gguf package reads and writes it."""

import warnings

import numpy as np
import pytest
import torch
from gguf_models import INT8, MXFP4, NVFP4, build, byte_level, sentencepiece
from safetensors.torch import load_file, save_file

from mxquant import quantize_


@pytest.fixture(scope="module")
def gguf(hf, oracle):
    return oracle("gguf")


@pytest.fixture
def read(gguf):
    """Each key's types and value."""

    def keys_of(file):
        fields = gguf.GGUFReader(file).fields.values()
        return {field.name: (field.types, field.contents()) for field in fields if not field.name.startswith("GGUF.")}

    return keys_of


@pytest.fixture
def published(hf, gguf, read, tmp_path):
    """A file from the gguf package's own writer, without mxquant's keys, and after `change(writer)`."""

    def write(change=lambda writer: None, tokenizer=None, model=None):
        ours, file = tmp_path / "ours.gguf", tmp_path / "published.gguf"
        hf.save(model or build(num_hidden_layers=1), ours, tokenizer=tokenizer or byte_level())
        writer = gguf.GGUFWriter(file, "llama")
        for key, (types, value) in read(ours).items():
            if not key.startswith(("mxquant.", "general.architecture", "general.name")):
                writer.add_key_value(key, value, *types)
        for tensor in gguf.GGUFReader(ours).tensors:
            writer.add_tensor(tensor.name, np.array(tensor.data), raw_dtype=tensor.tensor_type)
        change(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file

    return write


def test_fp4_weights_forbid_fp4_activations(hf, read, tmp_path):
    model, file = build("Mixtral", None, num_hidden_layers=1, tie_word_embeddings=True), tmp_path / "model.gguf"
    for name, config in {"q_proj": NVFP4, "k_proj": INT8, "experts": MXFP4}.items():
        quantize_(model, config, lambda _, fqn, name=name: fqn.endswith(name))
    quantize_(model, MXFP4, lambda _, fqn: fqn.endswith(("embed_tokens", "lm_head")))
    hf.save(model, file, tokenizer=byte_level())
    (_, names), (types, allowed) = (read(file)[f"general.tensor_extra.{key}"] for key in ("name", "prec_a4"))
    wanted = ["token_embd", "blk.0.attn_q", *(f"blk.0.ffn_{kind}_exps" for kind in ("gate", "up", "down"))]
    assert dict(zip(names, allowed, strict=True)) == {f"{name}.weight": False for name in wanted}
    assert [kind.name for kind in types] == ["ARRAY", "BOOL"]


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, {}),
        ({"do_sample": False}, {"temp": 0}),
        ({"do_sample": True, "temperature": 0.25, "top_k": 20}, {"temp": 0.25, "top_k": 20, "top_p": 1, "min_p": 0}),
        ({"repetition_penalty": 1.5}, {"penalty_repeat": 1.5, "penalty_last_n": 512}),
    ],
)
def test_sampling_settings_go_both_ways(hf, read, published, settings, keys):
    (model := build(num_hidden_layers=1)).generation_config.update(**settings)
    file = published(model=model)
    found = {key.rpartition(".")[2]: value for key, (_, value) in read(file).items() if ".sampling." in key}
    assert {key: value for key, value in found.items() if key != "sequence"} == keys
    assert settings.items() <= hf.load(file).generation_config.to_diff_dict().items()


def test_every_end_token_is_read(hf, published):
    (tokenizer := byte_level()).add_tokens(["<|eot_id|>", "<|start_header_id|>"], special_tokens=True)
    file = published(tokenizer=tokenizer, model=build(num_hidden_layers=1, eos_token_id=[7, 9, 11]))
    assert hf.load(file).generation_config.eos_token_id == [1, 7, 9, 11, tokenizer.convert_tokens_to_ids("<|eot_id|>")]


def decorate(writer):
    writer.add_name("A name")
    writer.add_license("apache-2.0")
    writer.add_tags(["one", "two"])
    writer.add_sampling_temp(0.7)
    writer.add_sampling_mirostat(2)
    writer.add_uint64("tool.count", 2**40)
    writer.add_int8("tool.offset", -3)
    writer.add_float64("tool.ratio", 0.1)
    writer.add_array("tool.bytes", b"\x00\xff")
    writer.add_expert_count(0)
    writer.add_uint32("tokenizer.ggml.fim_pre_token_id", 20)
    writer.add_eom_token_id(9)
    writer.add_tokenizer_pre("olmo")
    writer.add_tensor("blk.0.attn_q.input_scale", np.float32([0.5]))


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_copy_keeps_every_key_with_its_type(hf, gguf, read, published, tmp_path, make):
    model, before = hf.load(file := published(decorate, make())), read(file)
    file.unlink()
    with warnings.catch_warnings(action="error"):
        hf.save(model, copy := tmp_path / "copy.gguf")
    assert {key: value for key, value in read(copy).items() if not key.startswith("mxquant.")} == before
    assert [t.data.tolist() for t in gguf.GGUFReader(copy).tensors if t.name.endswith("input_scale")] == [[0.5]]


def test_a_copy_takes_what_the_user_changed(hf, read, published, tmp_path):
    model, copy = hf.load(file := published(decorate)), tmp_path / "copy.gguf"
    assert (model.generation_config.do_sample, model.generation_config.temperature) == (True, 0.7)
    model.generation_config.update(temperature=0.5, eos_token_id=[1, 9, 30])
    (tokenizer := hf.workflow.SourceModel(file).tokenizer).chat_template = "<s>{{ messages[0].content }}"
    hf.save(model, copy, tokenizer=tokenizer)
    keys = {key.rpartition(".")[2]: value for key, (_, value) in read(copy).items()}
    names = "temp", "mirostat", "license", "pre", "eot_token_id", "eom_token_id", "chat_template"
    assert [keys[name] for name in names] == [0.5, 2, "apache-2.0", "olmo", 9, 30, tokenizer.chat_template]
    with pytest.warns(UserWarning, match="not that of the source file.*tokenizer.ggml.fim_pre_token_id"):
        hf.save(model, copy, tokenizer=byte_level(add_bos_token=True))


def test_what_cannot_be_carried_is_named(hf, gguf, tmp_path):
    build(config=None, num_hidden_layers=1).save_pretrained(tmp_path / "source")
    weights = tmp_path / "source" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(4, 4)}, weights, {"format": "pt"})
    model = hf.load(tmp_path / "source", MXFP4)
    model.generation_config.update(no_repeat_ngram_size=3, stop_strings=["END"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        hf.save(model, tmp_path / "model.gguf", tokenizer=byte_level())
    named = [str(warning.message).rpartition(": ")[2] for warning in caught]
    assert named == ["mtp.fc.weight", "no_repeat_ngram_size, stop_strings"]


def test_the_earlier_name_of_the_rope_factor(hf, published):
    model = hf.load(published(lambda writer: writer.add_float32("llama.rope.scale_linear", 4)))
    assert model.config.rope_parameters == {"rope_type": "linear", "factor": 4, "rope_theta": 10000}


def test_sentencepiece_of_another_tool_is_read_as_llama_cpp_reads_it(hf, published):
    file = published(lambda writer: writer.kv_data[0].pop("tokenizer.ggml.metaspace.prepend_scheme"), sentencepiece())
    assert "".join(hf.workflow.SourceModel(file).tokenizer.tokenize("a</s>b<s> c")) == "▁a</s>▁b<s>▁▁c"
