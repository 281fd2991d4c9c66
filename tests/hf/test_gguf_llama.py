"""Our GGUF files in llama.cpp itself."""

import warnings

import llama_library
import pytest
import torch
from gguf_models import FAMILIES, FP6, INT8, MXFP4, NVFP4, TEMPLATE, TEXTS, build, byte_level, sentencepiece
from tiny_models import packed, snapshot

from mxquant import MXConfig, MXTensor, quantize_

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
    with warnings.catch_warnings(record=True, action="always") as caught, opened(model) as peer:
        if llama_library.is_old() and any("older builds" in str(warning.message) for warning in caught):
            pytest.skip("this build of llama.cpp computes such NVFP4 wrongly, as saving warned")
        assert error(peer, model) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("config", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
def test_families(opened, family, config):
    assert_agree(opened, build(family, config, head=INT8))


@pytest.mark.parametrize("family", ["Mistral", "GptOss"])
def test_a_mixture_of_types(opened, family):
    model = build(family, None)
    configs = {"q_proj": FP6, "k_proj": MXConfig(block_size=64), "v_proj": INT8, "o_proj": NVFP4, "embed_tokens": MXFP4}
    for name, config in configs.items():
        quantize_(model, config, lambda _, fqn, name=name: fqn.endswith(name))
    assert_agree(opened, model)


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


def test_a_window_becomes_the_context_length(opened):
    model = build("Mistral", sliding_window=256)
    with pytest.warns(UserWarning, match="no sliding window"), opened(model) as peer:
        assert peer.context_length == 256


def assert_same_tokens(peer, tokenizer, texts):
    for text in texts:
        assert peer.tokenize(text) == tokenizer(text)["input_ids"], text


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o"])
def test_pre_tokenizers(opened, name):
    from mxquant.hf.formats.gguf.vocabulary import PRE_TOKENIZERS

    row = PRE_TOKENIZERS[name]
    tokenizer = byte_level(row.build(), row.ignore_merges, add_bos_token=name == "qwen2", add_eos_token=name == "dbrx")
    tokenizer.add_tokens(["<think>", "two words"])
    # For these two, older builds cut words at combining marks, such as Devanagari's vowels.
    texts = (
        [text.replace("नमस्ते", "") for text in TEXTS]
        if llama_library.is_old() and name in ("tekken", "gpt-4o")
        else TEXTS
    )
    with opened(build(), tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, [*texts, "<s>user: <think> two words</s>\n<s>"])
        assert peer.chat_template == TEMPLATE


@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_sentencepiece(opened, add_prefix_space):
    tokenizer = sentencepiece(add_prefix_space=add_prefix_space)
    with opened(build(), tokenizer) as peer:
        assert_same_tokens(peer, tokenizer, TEXTS)


def test_every_end_token_stops_generation(opened):
    with opened(build(eos_token_id=[7, 9])) as peer:
        assert [token for token in range(640) if peer.ends(token)] == [1, 7, 9]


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
