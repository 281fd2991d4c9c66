"""Tiny models of each family in shapes that GGUF holds, and tiny tokenizers of each kind."""

import functools
import json

import torch
from family_models import BASE, dense_model  # noqa: F401

from mxquant import MXConfig, quantize_

MXFP4, NVFP4 = MXConfig(), MXConfig(round_scales_to_power_of_2=False)
INT8, FP6 = MXConfig(elem_dtype="int8"), MXConfig(elem_dtype="fp6_e2m3")

TEXTS = [
    "Hello, world! It's 2024: we'll pay $1,234,567.89 (or 3.14e-10) for THEIR don'ts.",
    "def f(x):\n\tif x  >= 10:\r\n        return {'a/b': [x ** 2]}  # camelCaseHTTP\n\n\n",
    "Größe, café, naïve; привет мир; 你好，世界。こんにちは 안녕 مرحبا ١٢٣ ½ x² नमस्ते",  # noqa: RUF001
    "🦙👩‍👩‍👧 ... !!! ---   trailing   ",
    "a   1   22 333 4444\n 55555\u00a0b",
    "",
]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>"


def build(family="Llama", config=MXFP4, head=None, dtype=torch.float32, **changes):
    """`head` is the config of the embedding and the output head."""
    model = dense_model(family, dtype, **changes)
    if config:
        quantize_(model, config)
    if head:
        quantize_(model, head, lambda _, fqn: fqn.endswith(("embed_tokens", "lm_head")))
    return model


def nvfp4_where_allowed(family):
    """A recipe with NVFP4 wherever every build of llama.cpp computes that correctly, and MXFP4 elsewhere."""
    from torchao.quantization import FqnToConfig

    if family in ("Mistral", "Mixtral", "Qwen3", "Qwen3Moe", "Gemma4Unified", "Qwen3_5", "Qwen3_5Moe"):
        return NVFP4
    if family == "Gemma4":
        return FqnToConfig({r"re:.*(self_attn|mlp)\..*_proj": NVFP4, r"re:.*(experts|input_gate|projection)": MXFP4})
    attention = "o" if "Olmo" in family else ".*"
    others = r"re:.*((self_attn|mlp)\.(shared_expert\.)?\w+_proj|experts)"
    return FqnToConfig({rf"re:.*self_attn\.{attention}_proj": NVFP4, others: MXFP4})


def byte_level(pre_tokenizer=None, ignore_merges=False, **options):
    """A BPE whose merges cross the places where pre-tokenizers split, so that the wrong one gives other tokens."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(_trained(byte_level=True))
    backend.pre_tokenizer = pre_tokenizer or tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.model.ignore_merges = ignore_merges
    return _wrapped(backend, **options)


def sentencepiece(**options):
    import transformers

    model = json.loads(_trained(byte_level=False))["model"]
    merges = list(map(tuple, model["merges"]))
    options = {"legacy": True, "chat_template": TEMPLATE, **options}
    return transformers.LlamaTokenizer(model["vocab"], merges, add_bos_token=True, **options)


def _wrapped(backend, **options):
    import transformers

    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


@functools.cache
def _trained(byte_level):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend, special, alphabet = Tokenizer(models.BPE()), ["<s>", "</s>", "<unk>"], []
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        texts = [text[start : start + 4] for text in TEXTS for start in range(len(text))]
    else:
        backend.pre_tokenizer, texts = pre_tokenizers.Metaspace(), TEXTS[:2]
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=630, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()
