"""Our GGUF files in llama.cpp itself."""

import itertools
import random
import re
import subprocess

import llama_library
import numpy as np
import pytest
import torch
from family_models import FAMILIES, WRAPPERS, long_logits
from gguf_models import (
    FP6,
    INT8,
    MXFP4,
    NVFP4,
    TEMPLATE,
    TEXTS,
    build,
    byte_level,
    nvfp4_where_allowed,
    sentencepiece,
)
from tiny_models import packed, snapshot

from mxquant import MXConfig, MXTensor, cli, quantize_

pytestmark = pytest.mark.slow

IDS, PROMPT = torch.randint(3, 600, (40,), generator=torch.Generator().manual_seed(0)).tolist(), 24
TOLERANCE = 0.04  # llama.cpp's int8 activations cost these models 0.7% to 2.6%


@pytest.fixture(scope="module")
def llama(missing):
    if not llama_library.find():
        missing("llama.cpp is needed: install llama-cpp-python, or set LLAMA_CPP_LIB_PATH")
    return llama_library.Llama


@pytest.fixture
def opened(hf, llama, tmp_path):
    def save_and_open(model, tokenizer=None):
        hf.save(model, tmp_path / "model.gguf", format="gguf", tokenizer=tokenizer or byte_level())
        return llama(tmp_path / "model.gguf")

    return save_and_open


@torch.no_grad()
def error(peer, model):
    """The median over the tokens, since int8 activations can tip a near tie in a router."""
    ours, theirs = model(torch.tensor([IDS])).logits[0, PROMPT - 1 :].float(), peer.logits(IDS, PROMPT)
    return float(((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).median())


def assert_agree(opened, model):
    with opened(model) as peer:
        assert error(peer, model) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("config", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
def test_families(opened, family, config):
    assert_agree(opened, build(family, nvfp4_where_allowed(family) if config is NVFP4 else config, head=INT8))


@pytest.mark.parametrize("family", ["Mistral", "GptOss"])
def test_a_mixture_of_types(opened, family):
    model = build(family, None)
    configs = {"q_proj": FP6, "k_proj": MXConfig(block_size=64), "v_proj": INT8, "o_proj": NVFP4, "embed_tokens": MXFP4}
    for name, config in configs.items():
        quantize_(model, config, lambda _, fqn, name=name: fqn.endswith(name))
    assert_agree(opened, model)


@pytest.mark.parametrize("family", ["Llama", "Qwen3_5Moe"])
def test_q5_0(opened, family):
    assert_agree(opened, build(family, "q5_0", head="q5_0"))


def test_a_tensor_scale_for_each_expert(hf, opened, tmp_path):
    model = build("Mixtral", NVFP4)
    for layer in model.model.layers:
        qdata, scale, top, *_ = layer.mlp.experts.gate_up_proj.packed
        tops = top * torch.tensor([[1, 2], [0.5, 1], [2, 0.25], [1.5, 3]]).repeat_interleave(128, 1).unsqueeze(-1)
        weight = MXTensor(qdata, scale.view(torch.float8_e4m3fn), tensor_scale=tops)
        layer.mlp.experts.gate_up_proj = torch.nn.Parameter(weight, requires_grad=False)
    assert_agree(opened, model)
    assert snapshot(hf.load(tmp_path / "model.gguf")) == snapshot(model)


@pytest.mark.parametrize("family", ["GraniteMoe", "GptOss"])
def test_a_file_of_llama_quantize(hf, llama, tmp_path, family):
    """It has MXFP4 experts and Q8_0 elsewhere."""
    from mxquant.hf.formats.gguf import container, writing

    model, dense, file = build(family, None), tmp_path / "dense.gguf", tmp_path / "model.gguf"
    writing.export(model, hf.folder.names.own_state(model), byte_level()).write_file(dense)
    keys, tensors = container.read(dense)
    container.write({key: value for key, value in keys.items() if "mxquant" not in key}, tensors, tmp_path / "bare")
    llama_library.quantize(tmp_path / "bare", file, file_type=38)
    with pytest.warns(UserWarning, match="Q8_0 tensors"):
        loaded = hf.load(file)
    assert [name.rpartition(".")[2] for name in packed(loaded)] == ["gate_up_proj", "down_proj"] * 2
    with llama(file) as peer:
        assert error(peer, loaded) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(opened, dtype):
    with opened(model := build("Qwen3", dtype=dtype)) as peer:
        assert error(peer, model.float()) < TOLERANCE


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("Llama", LLAMA3),
        ("GraniteMoe", LLAMA3),
        ("Qwen2", {"rope_type": "linear", "factor": 4.0}),
        ("Qwen2", {"rope_type": "dynamic", "factor": 4.0}),
        ("Qwen3", YARN),
        ("Qwen3", {**YARN, "attention_factor": 0.8}),
        ("GptOss", YARN),
        ("Mistral", {**YARN, "beta_fast": 4.0, "truncate": False}),
    ],
)
def test_rope_scaling(opened, family, rope):
    assert_agree(opened, build(family, rope_parameters={"rope_theta": 100.0, **rope}))


PATTERN = ["sliding_attention", "sliding_attention", "full_attention"]
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
VARIANTS = {
    "short factors": ("Phi3", dict(original_max_position_embeddings=512)),
    "no scaling": ("Phi3", dict(rope_parameters=PLAIN, tie_word_embeddings=True)),
    "own betas": ("Ministral3", dict(rope_parameters=FAMILIES["Ministral3"]["rope_parameters"] | {"beta_fast": 2.0})),
    "tied": ("Olmo3", dict(tie_word_embeddings=True, num_hidden_layers=3, layer_types=PATTERN)),
    "query scalar": (
        "Gemma3",
        dict(query_pre_attn_scalar=128, final_logit_softcapping=None, tie_word_embeddings=False),
    ),
    "no windows": ("Gemma3", dict(layer_types=["full_attention"] * 2)),
    "plain": (
        "Gemma4",
        dict(
            attention_k_eq_v=False,
            num_kv_shared_layers=0,
            hidden_size_per_layer_input=0,
            enable_moe_block=False,
            final_logit_softcapping=None,
            rope_parameters={"sliding_attention": PLAIN, "full_attention": PLAIN | {"rope_theta": 1000.0}},
        ),
    ),
    "equal heads": (
        "Qwen3_5",
        dict(linear_num_value_heads=2, rope_parameters=PLAIN | YARN | {"partial_rotary_factor": 0.5}),
    ),
}


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_other_settings_of_a_family(hf, opened, tmp_path, family, changes):
    from mxquant.hf.formats.gguf import container

    assert_agree(opened, model := build(family, **changes))
    keys, tensors = container.read(file := tmp_path / "model.gguf")
    container.write({key: value for key, value in keys.items() if "mxquant" not in key}, tensors, tmp_path / "bare")
    for loaded in hf.load(file), hf.load(tmp_path / "bare"):
        torch.testing.assert_close(long_logits(loaded), long_logits(model), atol=1e-3, rtol=0)


def test_long_rope_declares_the_context_in_which_short_prompts_agree(opened):
    with pytest.warns(UserWarning, match="-c 512 --override-kv phi3.context_length=int:512"):
        peer = opened(build("Phi3"))
    with peer:
        assert peer.context_length == 16


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_gives_its_language_model(hf, opened, tmp_path, family):
    with pytest.warns(UserWarning, match="vision tower .* left out: model.vis"):
        assert_agree(opened, model := build(family, head=INT8, multimodal=True))
    loaded = hf.load(tmp_path / "model.gguf")
    assert type(loaded).__name__ == f"{family}ForCausalLM"
    torch.testing.assert_close(long_logits(loaded), long_logits(model), atol=1e-4, rtol=0)


def test_a_window_that_spans_the_context(opened):
    with opened(model := build("Mistral", sliding_window=40, max_position_embeddings=40)) as peer:
        assert peer.context_length == 40 and error(peer, model) < TOLERANCE


def assert_same_tokens(peer, tokenizer, texts):
    for text in texts:
        assert peer.tokenize(text) == tokenizer(text)["input_ids"], text


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_pre_tokenizers(opened, name):
    from mxquant.hf.formats.gguf.vocabulary import PRE_TOKENIZERS

    row = PRE_TOKENIZERS[name]
    tokenizer = byte_level(row.build(), row.ignore_merges, add_bos_token=name == "qwen2", add_eos_token=name == "dbrx")
    tokenizer.add_tokens(["<think>", "two words"])
    tokenizer.chat_template = template = None if name == "dbrx" else TEMPLATE  # EOS would end each chat prompt.
    # For these two, older builds cut words at combining marks, such as Devanagari's vowels.
    texts = (
        [text.replace("नमस्ते", "") for text in TEXTS]
        if llama_library.is_old() and name in ("tekken", "gpt-4o")
        else TEXTS
    )
    with opened(build(), tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, [*texts, "<s>user: <think> two words</s>\n<s>"])
        assert peer.chat_template == (template or "")


@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_sentencepiece(opened, add_prefix_space):
    tokenizer = sentencepiece(add_prefix_space=add_prefix_space)
    with opened(build(), tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, [*TEXTS, "a</s>b<s>\nc"])
        prompt = tokenizer.apply_chat_template(chat := [{"role": "user", "content": "Hello"}], tokenize=False)
        assert peer.tokenize(prompt, add_special=False) == tokenizer.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize("start", ["<s>[INST] ", "<s> [INST] "], ids=["as Llama 2", "as Mistral"])
def test_the_command_takes_a_choice_for_transformers_default_sentencepiece(hf, llama, tmp_path, capsys, start):
    tokenizer = sentencepiece(legacy=False, chat_template=start + "{{ messages[0].content }} [/INST]")
    for part in build(config=None, num_hidden_layers=1), tokenizer:
        part.save_pretrained(tmp_path / "dense")
    command = ["quantize", str(tmp_path / "dense"), str(file := tmp_path / "model.gguf"), "--elem-dtype", "mxfp4"]
    assert cli.main(command) == 1 and "--prefix-space never for a chat model" in capsys.readouterr().err
    assert cli.main([*command, "--prefix-space", "never"]) == 0
    prompt = tokenizer.apply_chat_template(chat := [{"role": "user", "content": "Hello"}], tokenize=False)
    with llama(file) as peer:
        assert peer.tokenize(prompt, add_special=False) == tokenizer.apply_chat_template(chat)["input_ids"]

    tokenizer.chat_template, ids = None, tokenizer("a</s>b").input_ids
    hf.save(build(num_hidden_layers=1), file, tokenizer=tokenizer, prefix_space="always")
    assert tokenizer("a</s>b").input_ids == ids
    with llama(file) as peer:
        assert_same_tokens(peer, tokenizer, TEXTS)


@pytest.mark.parametrize("ends", [[7, 9], [7, 9, 11], [630, 631, 7, 9, 11, 13, 15]])
def test_every_end_token_stops_generation(opened, ends):
    (tokenizer := byte_level()).add_tokens(["<|im_end|>", "<|eot_id|>"] if 630 in ends else [], special_tokens=True)
    ends = [{630: len(tokenizer) - 2, 631: len(tokenizer) - 1}.get(token, token) for token in ends]
    with opened(build(eos_token_id=ends), tokenizer) as peer:
        assert [token for token in range(640) if peer.ends(token)] == sorted([1, *ends])


@pytest.mark.parametrize(
    "texts",
    [
        ["<|end|>", "<end_of_turn>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|start|>"],
        ["<|end|>", "<|return|>", "<|call|>"],
        ["<eos>", "<turn|>", "<|tool_response>", "<tool_response|>"],
    ],
    ids=["by text", "as gpt-oss", "as Gemma 4"],
)
def test_a_foreign_file_stops_where_llama_cpp_does(hf, llama, tmp_path, texts):
    from mxquant.hf.formats.gguf import container

    hf.save(build(num_hidden_layers=1), tmp_path / "ours.gguf", tokenizer=byte_level())
    keys, tensors = container.read(tmp_path / "ours.gguf")
    keys["tokenizer.ggml.tokens"][-len(texts) :] = texts
    container.write({key: value for key, value in keys.items() if "mxquant" not in key}, tensors, tmp_path / "bare")
    with llama(tmp_path / "bare") as peer:
        ends = hf.load(tmp_path / "bare").generation_config.eos_token_id
        assert len(ends) > 2 and sorted(ends) == [token for token in range(640) if peer.ends(token)]


@pytest.mark.parametrize("as_phi3", [True, False])
def test_control_tokens_that_strip_whitespace(hf, opened, tmp_path, as_phi3):
    """llama.cpp strips only for a file that is named Phi-3, and then after all tokens but three."""
    from tokenizers import AddedToken

    tokenizer, stripping = byte_level(chat_template=None), ["</s>", "<|user|>"] if as_phi3 else ["<|user|>"]
    tokenizer.add_tokens(["<|endoftext|>", *(AddedToken(t, rstrip=True, special=True) for t in stripping)], True)
    texts = ["<|user|>\n a</s> b<s> c<|endoftext|> d"] if as_phi3 else ["a <|user|>b</s> c"]
    with opened(build("Phi3", rope_parameters=PLAIN), tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, texts)
    assert hf.workflow.SourceModel(tmp_path / "model.gguf").tokenizer(texts).input_ids == tokenizer(texts).input_ids


def test_a_control_token_needs_no_embedding(opened):
    (tokenizer := byte_level()).add_tokens(["<image_soft_token>"], special_tokens=True)
    with opened(build("Gemma3", vocab_size=len(tokenizer) - 1), tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, TEXTS)


def test_llama_cpp_samples_as_the_model_does(hf, llama, missing, tmp_path):
    if not (program := llama_library.find().parents[1] / "bin" / "llama-completion").exists():
        missing("llama.cpp's programs are needed")
    model, file = build(num_hidden_layers=1), tmp_path / "model.gguf"
    model.generation_config.update(do_sample=True, temperature=0.25, top_k=20, repetition_penalty=1.5)
    hf.save(model, file, tokenizer=byte_level())
    # llama.cpp may drop the end of its log when it exits, so it is left waiting for input until the log is read.
    command = [program, "-m", file, "-p", "Hi", "-t", "1", "-no-cnv", "--interactive-first"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, errors="replace", **pipes) as process:
        log = "".join(itertools.takewhile(lambda line: "interactive mode." not in line, process.stderr))
        process.kill()
    for setting in "temp = 0.250", "top_k = 20", "top_p = 1.000", "min_p = 0.000", "repeat_penalty = 1.500":
        assert setting in log
    assert "repeat_last_n = 512" in log and re.search("sampler chain: .*temp.*top-k.*top-p.*min-p", log)


def test_a_name_does_not_change_the_tokens(opened):
    (model := build(num_hidden_layers=1)).name_or_path = "someone/Phi-3-as-Llama"
    with opened(model, tokenizer := byte_level()) as peer:
        assert_same_tokens(peer, tokenizer, ["a</s> b"])


# Keys and tensors that other tools may put in a file. Some have no effect, and some cannot be applied.
EDITS = [
    {"rope.scale_linear": 4.0},
    {"rope.scale_linear": 4.0, "rope.scaling.factor": 2.0},
    {"rope.scaling.type": "none", "rope.scaling.factor": 8.0},
    {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64},
    {"rope.scaling.type": "yarn", "rope.scale_linear": 4.0, "rope.scaling.yarn_beta_fast": 2.0},
    {"rope.scaling.attn_factor": 1.5},
    {"rope.freq_base": 30.0},
    {"rope.freq_base_swa": 30.0},
    {"rope.scaling.finetuned": False},
    {"attention.layer_norm_rms_epsilon": 0.01},
    {"attention.causal": True},
    {"attention.scale": 0.7},
    {"attention.sliding_window": 5},
    {"expert_used_count": 3},
    {"expert_weights_scale": 2.0},
    {"rope_freqs.weight": 8},
    {"output.weight": None},
]


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("Olmo2", "Gemma4Unified", "Qwen3_5")]
)
def test_any_accepted_file_gives_the_same_logits_when_written_again(hf, llama, tmp_path, family):
    from mxquant.hf.formats.gguf import container

    generator, accepted = random.Random(family), 0
    original, first, second = (tmp_path / f"{name}.gguf" for name in ("original", "first", "second"))
    config = generator.choice([MXFP4, INT8, nvfp4_where_allowed(family)])
    hf.save(build(family, config, generator.choice([None, INT8])), original, tokenizer=byte_level())
    for edit in generator.sample(EDITS, 8):
        keys, tensors = container.read(original)
        if generator.random() < 0.5:
            keys = {key: value for key, value in keys.items() if not key.startswith("mxquant.")}
        name, embedding = keys["general.architecture"], tensors["token_embd.weight"]
        for key, value in (generator.choice(EDITS[:7]) | edit).items():
            if key == "output.weight":
                tensors[key] = embedding._replace(read=lambda embedding=embedding: embedding.read()[::-1])
            elif key == "rope_freqs.weight" and name in ("llama", "granite", "granitemoe"):
                factors = np.linspace(1, value, keys[f"{name}.rope.dimension_count"] // 2, dtype=np.float32)
                tensors[key] = tensors["output_norm.weight"]._replace(shape=factors.shape, read=factors.copy)
            elif key != "rope_freqs.weight":
                keys[f"{name}.{key}"] = value
        container.write(keys, tensors, first)
        try:
            model = hf.load(first)
        except ValueError as refusal:
            assert re.search(r"cannot apply|does not read", str(refusal)), edit
            continue
        hf.save(model, second)
        with llama(first) as before, llama(second) as after:
            wanted, found = before.logits(IDS, PROMPT), after.logits(IDS, PROMPT)
        assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 1e-3, (edit, keys.keys())
        accepted += 1
    assert accepted >= 2


def test_a_real_model_chats(hf, oracle, opened):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = oracle("transformers").AutoTokenizer.from_pretrained(name), hf.load(name, MXFP4, dtype="float32")
    quantize_(model, INT8, lambda _, fqn: fqn.endswith(("embed_tokens", "lm_head")))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with opened(model, tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, TEXTS)
        ids = peer.tokenize(
            tokenizer.apply_chat_template(
                chat, chat_template=peer.chat_template, tokenize=False, add_generation_prompt=True
            )
        )
        assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        steps, answer = [peer.feed(ids)], []
        while not peer.ends(token := int(steps[-1].argmax())) and len(answer) < 16:
            answer.append(token)
            steps.append(peer.feed([token]))
    assert "Paris" in tokenizer.decode(answer)
    with torch.no_grad():
        ours = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 :].log_softmax(-1)
    assert (ours.exp() * (ours - torch.stack(steps).log_softmax(-1))).sum(-1).mean() < 0.02
