"""GGUF files: their bytes as the gguf package reads them, what is refused, and `hf.load`. llama.cpp runs them in
test_gguf_llama.py, and test_gguf_tokenizers.py checks their vocabularies."""

import errno
import random
import re
import struct

import numpy as np
import pytest
import torch
from family_models import FAMILIES, long_logits
from gguf_models import FP6, INT8, MXFP4, NVFP4, TEXTS, build, byte_level, nvfp4_where_allowed
from tiny_models import contents, logits, packed, snapshot, tiny

from mxquant import Float8Config, MXConfig, cli, quantize_


@pytest.fixture(scope="module")
def gguf(oracle):
    return oracle("gguf")


@pytest.fixture(scope="module")
def parts(hf, gguf):
    from mxquant.hf.formats.gguf import blocks, container

    return type("Parts", (), {"blocks": blocks, "container": container})


@pytest.fixture(scope="module")
def tokenizer(hf):
    return byte_level()


@pytest.fixture
def save(hf, gguf, tokenizer, tmp_path):
    def to_file(model, name="model.gguf"):
        hf.save(model, tmp_path / name, format="gguf", tokenizer=tokenizer)
        return tmp_path / name

    return to_file


@pytest.fixture(scope="module")
def stored(hf, gguf, tokenizer, tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "model.gguf"
    hf.save(build("Qwen2", head=INT8, num_hidden_layers=1), file, tokenizer=tokenizer)
    return file


@pytest.fixture
def edited(parts, tmp_path):
    """A copy of a file as another tool would write it: without our own keys, and after `change(keys, tensors)`."""

    def edit(file, change=lambda keys, tensors: None):
        keys, tensors = parts.container.read(file)
        keys = {key: value for key, value in keys.items() if not key.startswith("mxquant.")}
        change(keys, tensors)
        parts.container.write(keys, tensors, tmp_path / "edited.gguf")
        return tmp_path / "edited.gguf"

    return edit


def test_every_family_with_gguf_names_has_a_test(hf, gguf):
    from mxquant.hf.formats.gguf.architectures import SUPPORTED

    assert {row.prefix for row in SUPPORTED.values()} == set(FAMILIES)


def test_the_gguf_package_reads_our_values(gguf, save):
    model = build("Qwen2", None, dtype=torch.bfloat16, num_hidden_layers=1)
    configs = {"q": MXFP4, "k": NVFP4, "v": INT8, "o": FP6, "down": MXConfig(block_size=256), "gate": "q5_0"}
    for name, config in configs.items():
        quantize_(model, config, lambda _, fqn, name=name: fqn.endswith(f".{name}_proj"))
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(save(model)).tensors}
    names, types = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1), {}
    for name, weight in model.named_parameters():
        tensor = tensors.pop(names.get_name(name, (".weight", ".bias")))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        types[name.split(".", 3)[-1]] = tensor.tensor_type.name
        if name.endswith("k_proj.weight"):
            scaled = values * float(tensors.pop("blk.0.attn_k.scale").data[0])
            torch.testing.assert_close(scaled, weight.dequantize(torch.float32), rtol=2e-7, atol=0)
        else:
            assert torch.equal(values, weight.dequantize(torch.float32) if name in packed(model) else weight.float())
    assert not tensors
    assert [types[f"self_attn.{name}_proj.weight"] for name in "qkvo"] == ["MXFP4", "NVFP4", "Q8_0", "Q8_0"]
    assert (types["mlp.up_proj.weight"], types["self_attn.q_proj.bias"]) == ("BF16", "F32")
    assert types["mlp.gate_proj.weight"] == "Q5_0"


def test_a_weight_of_several_chunks(hf, save, monkeypatch):
    model = build("Qwen3_5Moe")
    whole = save(model).read_bytes()
    monkeypatch.setattr(hf.formats.gguf.writing, "_CHUNK_VALUES", 7000)
    assert save(model).read_bytes() == whole


def test_q8_0_at_the_ends_of_float16(gguf, save):
    def stored(module, rows):
        model = build("Qwen2", None, num_hidden_layers=1)
        weight = model.get_submodule(module).weight.data.zero_()
        weight[: len(rows), :2] = torch.tensor(rows)
        quantize_(model, INT8, lambda _, fqn: fqn == module)
        name = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1).get_name(module) + ".weight"
        (tensor,) = (tensor for tensor in gguf.GGUFReader(save(model)).tensors if tensor.name == name)
        return tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type)[: len(rows), :2].tolist()

    up, ends = "model.layers.0.mlp.up_proj", [[2.0**21, -(2.0**20)], [2.0**-18, 2.0**-24], [0, 0]]
    assert stored(up, ends) == ("Q8_0", ends)
    for rows in [*ends, [2.0**-20, 0.75 * 2.0**-24]], [*ends, [2.0**22, 127 * 2.0**16]], [[2.0**-100, 0]]:
        assert stored(up, rows) == ("BF16", rows)
    # The embeddings of untrained tokens do not double the size of the table.
    untrained = [[2.0**-20, 0.75 * 2.0**-24], [1e-21, 0]]
    assert stored("model.embed_tokens", ends + untrained) == ("Q8_0", [*ends, [2.0**-20, 2.0**-24], [0, 0]])
    assert stored("model.embed_tokens", untrained[:1]) == ("BF16", untrained[:1])


@pytest.mark.parametrize("factor", [0, 1e-9, 1e-3, 1, 1e5])
def test_q5_0_keeps_its_values_at_any_magnitude(hf, gguf, save, factor):
    model = build("Qwen2", None, num_hidden_layers=1)
    rows = model.model.layers[0].mlp.up_proj.weight.data
    rows *= factor * torch.logspace(0, -6, len(rows)).unsqueeze(1)
    dense = rows.clone()
    quantize_(model, "q5_0")
    values = model.model.layers[0].mlp.up_proj.weight.dequantize()
    assert (values - dense).abs().max() <= max(dense.abs().max() / 15, 2.0**-22)
    file = save(model)
    (tensor,) = (t for t in gguf.GGUFReader(file).tensors if t.name == "blk.0.ffn_up.weight")
    assert tensor.tensor_type.name == "Q5_0"
    assert torch.equal(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), values)
    loaded = hf.load(file).model.layers[0].mlp.up_proj.weight
    assert loaded.format.q5_0 and torch.equal(loaded.dequantize(), values)


def test_q5_0_refuses_scales_beyond_float16(save):
    model = build("Qwen2", None, num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e7
    quantize_(model, "q5_0")
    with pytest.raises(ValueError, match=r"up_proj.*float16 cannot hold its scales"):
        save(model)


@pytest.mark.parametrize("family", ["Llama", "Qwen3_5Moe"])
def test_q5_0_loads_back_packed(hf, save, family):
    model = build(family, "q5_0", "q5_0")
    wanted, found = packed(model), packed(hf.load(save(model)))
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name].dequantize(), weight.dequantize()) for name, weight in wanted.items())


def assert_same_weights(loaded, model):
    """The file has 1 + weight for some norms and -exp(A_log), in float32. All other tensors keep their bits."""
    wanted, found = snapshot(model), snapshot(loaded)
    assert found.keys() == wanted.keys()
    for name in (name for name in wanted if found[name] != wanted[name]):
        assert name.endswith(("norm.weight", "A_log")) and re.match("Gemma3|Qwen3_5", type(model).__name__), name
        torch.testing.assert_close(loaded.get_parameter(name), model.get_parameter(name), atol=3e-7, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_load_gives_the_model_back(hf, save, edited, family):
    depth = {} if "layer_types" in FAMILIES[family] or family == "GptOss" else {"num_hidden_layers": 1}
    model = build(family, nvfp4_where_allowed(family), INT8, **depth)
    model.generation_config.update(do_sample=True, temperature=0.5)
    loaded = hf.load(file := save(model))
    assert type(loaded) is type(model) and loaded.generation_config.temperature == 0.5
    assert_same_weights(loaded, model)
    is_tied = model.config.tie_word_embeddings and family != "Qwen2Moe"  # llama.cpp needs its head.
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == is_tied
    foreign = hf.load(edited(file))
    assert_same_weights(foreign, model)
    torch.testing.assert_close(long_logits(foreign), long_logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "yarn", "original_max_position_embeddings": 16, "attention_factor": 0.7},
        {
            "rope_type": "llama3",
            "original_max_position_embeddings": 16,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    ],
)
def test_rope_scaling_is_read_from_the_keys(hf, save, edited, rope):
    rope = {"rope_theta": 100.0, "factor": 8.0, **rope}
    model = build(rope_parameters=rope, num_hidden_layers=1, max_position_embeddings=128)
    torch.testing.assert_close(logits(hf.load(edited(save(model)))), logits(model), atol=1e-3, rtol=0)


def test_a_loaded_model_keeps_its_dtype_and_saves_the_same_file(hf, save):
    model = build("Mistral", FP6, dtype=torch.bfloat16, num_hidden_layers=1, sliding_window=600)
    model.generation_config.update(do_sample=True, temperature=0.7)
    loaded = hf.load(file := save(model))
    assert torch.equal(logits(loaded), logits(model)) and loaded.config.sliding_window == 600
    assert save(loaded, "again.gguf").read_bytes() == file.read_bytes()
    hf.save(loaded, file.with_name("own_tokenizer.gguf"))
    assert file.with_name("own_tokenizer.gguf").read_bytes() == file.read_bytes()


def test_edited_keys_outrank_our_own_records(hf, gguf, stored, tmp_path):
    (file := tmp_path / "sha256-1f").write_bytes(stored.read_bytes())  # as caches name files
    field = gguf.GGUFReader(file, "r+").get_field("qwen2.rope.freq_base")
    field.parts[field.data[0]][0] = 77
    assert hf.load(file).config.rope_parameters["rope_theta"] == 77


def test_the_layouts_of_other_tools(hf, save, edited):
    """llama.cpp's converter also writes these tensors. Its newer versions add a block for multi-token prediction."""

    def change(keys, tensors):
        name = keys["general.architecture"]
        gate, up = (tensors.pop(f"blk.1.ffn_{kind}_exps.weight") for kind in ("gate", "up"))
        joined = np.concatenate([gate.read(), up.read()], -2)
        tensors["blk.1.ffn_gate_up_exps.weight"] = gate._replace(shape=(4, 128, 64), read=joined.copy)
        if name == "gemma4":
            tensors["blk.3.attn_k.weight"] = tensors["blk.1.attn_k.weight"]
        else:
            tensors[row] = tensors[row := "blk.0.ffn_gate_inp_shexp.weight"]._replace(shape=(1, 64))
            tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
            keys |= {f"{name}.block_count": 3, f"{name}.nextn_predict_layers": 1}

    for model in build("Gemma4"), build("Qwen3_5Moe"):
        assert_same_weights(loaded := hf.load(edited(save(model), change)), model)
    with pytest.warns(UserWarning, match="left out: blk.2.nextn.enorm.weight"):
        save(loaded)


def test_a_split_file(hf, parts, stored, tmp_path):
    keys, tensors = parts.container.read(stored)
    first, second = (tmp_path / f"m-0000{index}-of-00002.gguf" for index in (1, 2))
    parts.container.write({**keys, "split.count": np.uint16(2)}, dict(list(tensors.items())[:5]), first)
    with pytest.raises(FileNotFoundError, match=second.name):
        hf.load(first)
    parts.container.write({"general.architecture": "qwen2", "split.count": 2}, dict(list(tensors.items())[5:]), second)
    assert snapshot(hf.load(second)) == snapshot(hf.load(stored))


def test_other_quantized_types(hf, gguf, parts, stored, edited):
    def requantize(kind, only=""):
        def change(keys, tensors):
            for name, blob in tensors.items():
                if len(blob.shape) == 2 and only in name:
                    rows = gguf.quantize(gguf.dequantize(blob.read(), blob.type) * 1.1, kind).view(np.uint8)
                    tensors[name] = blob._replace(type=kind, read=lambda rows=rows: rows)

        return edited(stored, change)

    with pytest.warns(UserWarning, match="no format for the file's Q8_0 tensors"):
        model = hf.load(requantize(gguf.GGMLQuantizationType.Q8_0, "token_embd"))
    assert len(packed(model)) == 8
    wanted = hf.load(stored).model.embed_tokens.weight.dequantize() * 1.1
    torch.testing.assert_close(model.model.embed_tokens.weight.data, wanted, atol=3e-3, rtol=0)
    for name in "Q4_0", "Q5_0":
        with pytest.raises(ValueError, match=f"it is quantized as {name}"):
            hf.load(requantize(gguf.GGMLQuantizationType[name]))
    model = hf.load(requantize(gguf.GGMLQuantizationType.F16), INT8)
    assert model.dtype == torch.float16 and {weight.elem_dtype for weight in packed(model).values()} == {"int8"}


UP = "blk.0.ffn_up.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k, _: k.update({"general.architecture": "gemma2"}), "architecture is 'gemma2'"),
        (lambda k, _: k.update({"general.type": "adapter"}), "holds no whole model"),
        (lambda k, _: k.pop("qwen2.embedding_length"), "has no qwen2.embedding_length"),
        (lambda k, _: k.update({"qwen2.block_count": 4_000_000_000}), "declares 4000000000 layers"),
        (lambda k, _: k.update({"qwen2.attention.head_count": 0}), "head_count must be one positive number"),
        (lambda k, _: k.update({"qwen2.attention.head_count_kv": [2]}), "head_count_kv must be one positive number"),
        (lambda k, _: k.update({"qwen2.feed_forward_length": 2_000_000_000}), "has shape"),
        (lambda k, _: k.update({"qwen2.rope.dimension_count": 8}), "dimension_count differ"),
        (lambda k, _: k.update({"qwen2.rope.scaling.type": "longrope"}), "RoPE scaling: 'longrope'"),
        (lambda k, _: k.update({"qwen2.attention.causal": False}), "cannot apply qwen2.attention.causal"),
        (lambda k, _: k.update({"qwen2.attn_logit_softcapping": 5.0}), "cannot apply qwen2.attn_logit_softcapping"),
        (lambda k, _: k.update({"qwen2.rope.freq_base_swa": 5.0}), "cannot apply qwen2.rope.freq_base_swa"),
        (lambda k, _: k.update({"general.sampling.temp": "hot"}), "general.sampling.temp must be a number"),
        (lambda _, t: t.pop(UP), "lacks weights.*up_proj"),
        (lambda _, t: t.update({"blk.0.attn_qkv.weight": t[UP]}), "no place for blk.0.attn_qkv.weight"),
        (lambda _, t: t.update({"blk.0.ffn_up.scale": t[UP]}), "no place for blk.0.ffn_up.scale"),
        (lambda _, t: t.update({"blk.0.attn_output.bias": t["output_norm.weight"]}), "no place for .*o_proj.bias"),
        (lambda _, t: t.update({UP: t[UP]._replace(read=lambda: np.full((128, 34), 255, np.uint8))}), f"{UP}.*255"),
    ],
)
def test_files_that_are_not_read(hf, stored, edited, change, message):
    with pytest.raises(ValueError, match=f"edited.gguf.*{message}"):
        hf.load(edited(stored, change))


def test_damaged_files(hf, parts, stored, tmp_path):
    data, file = stored.read_bytes(), tmp_path / "bad.gguf"
    count = data.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    for content, message in [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (data[:8] + struct.pack("<Q", 2**60) + data[16:], "damaged"),
        (data[:count] + struct.pack("<Q", 2**60) + data[count + 8 :], "damaged"),
        *((data[:size], "truncated") for size in (10, 100, count, len(data) - 40)),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"bad.gguf.*{message}"):
            hf.load(file)
    with pytest.raises(FileNotFoundError, match="there is no file"):
        hf.load(tmp_path / "absent.gguf")

    generator, table, refused = random.Random(0), data.index(b"token_embd.weight"), 0
    for _ in range(100):
        at = generator.choice([generator.randrange(700), table + generator.randrange(700)])
        file.write_bytes(data[:at] + generator.randbytes(1) + data[at + 1 :])
        try:
            parts.container.read(file)
        except ValueError as error:
            refused += str(error).startswith(str(file))
    assert refused > 20


def with_nan():
    model = build(config=None)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    quantize_(model, MXFP4)
    return model


def pruned():
    model = build()
    del model.model.layers[1]
    return model


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "attention_factor": 2.0}


def rope_by_type(sliding_base, **full):
    plain = {"rope_type": "default", "rope_theta": 100.0}
    return {"sliding_attention": plain | {"rope_theta": sliding_base}, "full_attention": plain | full}


def quantized(model):
    quantize_(model, MXFP4)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantized(tiny("gpt2")), "not for GPT2LMHeadModel"),
        (lambda: build().model, "not for LlamaModel"),
        (lambda: build(config=None), "no packed weights"),
        (lambda: build(config=MXConfig(elem_dtype="fp8_e4m3")), "q_proj.weight: GGUF has no type for fp8_e4m3"),
        (lambda: build(config=MXConfig(block_size=16)), "no type for fp4_e2m1/16/e8m0"),
        (lambda: build(config=MXConfig(hadamard=True)), "no type for .*hadamard"),
        (lambda: build(config=Float8Config()), "no type for fp8_e4m3/32/row"),
        (lambda: build(config=MXConfig(activation_dtype="fp4_e2m1")), "rounds its inputs to fp4_e2m1"),
        (lambda: build(intermediate_size=80), "down_proj.weight: its rows have 80 values"),
        (lambda: build("Mistral", NVFP4, intermediate_size=96), "NVFP4 needs a multiple of 64"),
        (lambda: build(head=NVFP4), "embedding's NVFP4 tensor scale"),
        (lambda: build(config=NVFP4), "gate_proj.weight: some builds of llama.cpp skip the NVFP4 tensor scale"),
        *(
            (lambda f=f: build(f, NVFP4), "some builds")
            for f in ("Qwen2", "Qwen2Moe", "Granite", "GraniteMoe", "GptOss")
        ),
        (lambda: build("Mistral", sliding_window=256), "set max_position_embeddings to 256"),
        (lambda: build(eos_token_id=list(range(10, 17))), "would not stop at 15, 16"),
        (with_nan, "layers.1.mlp.up_proj.weight: it has NaN"),
        (pruned, "differs from its config in model.layers.1"),
        (lambda: build(hidden_act="gelu"), "hidden_act='gelu'"),
        (lambda: build("Mistral", sliding_window=7), "no sliding window"),
        (lambda: build("Qwen3", use_sliding_window=True, sliding_window=7, max_window_layers=1), "no sliding window"),
        (lambda: build("GptOss", layer_types=["full_attention", "sliding_attention"]), "in layers 0, 2, 4"),
        (lambda: build("GptOss", swiglu_limit=1.0), "swiglu_limit=7.0"),
        (lambda: build("Qwen3Moe", mlp_only_layers=[0]), "mlp_only_layers"),
        (lambda: build("Qwen2Moe", norm_topk_prob=True), "norm_topk_prob=False"),
        (lambda: build("Qwen2", head_dim=32), "needs head_dim"),
        (lambda: build("Qwen2", rope_parameters={"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0}), "scale RoPE"),
        (lambda: build(vocab_size=600), "has 600 embeddings"),
        (lambda: build("SmolLM3", no_rope_layer_interval=2), "skips RoPE in every fourth layer"),
        (lambda: build("Olmo2", NVFP4), "q_proj.weight: some builds"),
        (lambda: build("Olmo3", layer_types=["sliding_attention"] * 2), "and layers without"),
        (lambda: build("Olmo3", rope_parameters=rope_by_type(5.0)), "plain RoPE with rope_theta=100.0"),
        (lambda: build("Phi3", sliding_window=255), "set max_position_embeddings to 255"),
        (lambda: build("Gemma3", hidden_activation="relu"), "hidden_activation='relu'"),
        (lambda: build("Gemma3", use_bidirectional_attention=True), "is bidirectional"),
        (lambda: build("Gemma3", rope_parameters=rope_by_type(5.0, **YARN)), "factor to sliding layers too"),
        (lambda: build("Gemma4", NVFP4), "per_layer_input_gate.weight: some builds"),
        (lambda: build("Gemma4", num_kv_shared_layers=1), "two layers before those that share"),
        (lambda: build("Gemma4", vocab_size_per_layer_input=600), "vocab_size_per_layer_input"),
        (lambda: build("Qwen3_5", linear_key_head_dim=32), "needs linear_key_head_dim"),
        (lambda: build("Qwen3_5", layer_types=["full_attention", "linear_attention"]), "in every nth layer"),
        (lambda: build("Qwen3_5", linear_key_head_dim=16, linear_value_head_dim=16), "32 inputs in each"),
    ],
)
def test_models_that_are_refused(save, tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        save(make())
    assert not contents(tmp_path)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_is_cut_short_leaves_the_earlier_file(parts, save, stored, tmp_path, monkeypatch, error):
    def fail(packed, kind):
        raise error

    (tmp_path / "model.gguf").write_bytes(stored.read_bytes())
    monkeypatch.setattr(parts.blocks, "encode", fail)
    with pytest.raises(type(error)):
        save(build(num_hidden_layers=1))
    assert contents(tmp_path) == {"model.gguf": stored.read_bytes()}


def test_a_folder_takes_the_tokenizer_too(hf, tokenizer, tmp_path):
    hf.save(build(num_hidden_layers=1), tmp_path, tokenizer=tokenizer)
    assert {"tokenizer.json", "chat_template.jinja", "config.json"} <= contents(tmp_path).keys()


def test_the_command_line(hf, gguf, tokenizer, tmp_path, capsys):
    def run(*arguments):
        status, printed = cli.main(list(map(str, arguments))), capsys.readouterr()
        return printed.err if status else printed.out

    source, out = tmp_path / "source", tmp_path / "new" / "out.gguf"
    build(config=None, num_hidden_layers=1, mlp_bias=False).save_pretrained(source)
    tokenizer.save_pretrained(source)
    assert "in the gguf format" in run("quantize", source, out, "--format", "gguf", "--elem-dtype", "mxfp4")
    assert snapshot(hf.load(out)) == snapshot(hf.load(source, MXFP4))
    answer = run("generate", out, "Hello", "--max-new-tokens", 5)
    assert answer.strip() and answer == run("generate", source, "Hello", "--max-new-tokens", 5, "--elem-dtype", "mxfp4")
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS) * 4, encoding="utf-8")
    assert "Scored on" in run("eval", source, out, "--text", text, "--tokens", 64)

    before = contents(out.parent)
    for arguments, message in [
        ((source, out), "pass --overwrite"),
        ((out, out, "--overwrite"), "is the model itself"),
        ((source, out.parent, "--format", "gguf"), "is a folder"),
        ((source, out, "--overwrite", "--gptq", "--text", text, "--elem-dtype", "fp6_e3m2"), "no type for fp6_e3m2"),
    ]:
        assert message in run("quantize", *arguments)
        assert contents(out.parent) == before
    assert "in the gguf format" in run("quantize", source, out, "--overwrite", "--nvfp4")
    assert contents(out.parent) != before
