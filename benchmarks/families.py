"""Each family's smallest model, with random weights, in turns with llama.cpp on the same bytes.

    python benchmarks/families.py [NAME ...] --llama-bench llama.cpp/build/bin/llama-bench

The layers are MXFP4, and the head and the embedding MXINT8. Their codes are drawn directly, so no dense model is ever
in memory. Rates are in tokens a second.
"""

import argparse
import copy
import math
import tempfile
from pathlib import Path

import accelerate
import tokenizers
import torch
import transformers
from _decoders import Comparison, pack_head_
from _llama import LlamaBench
from _timing import machine, print_rows, quiet_transformers

from mxquant import MXTensor, quantize_
from mxquant.tensor import wrap

SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
OLMO_ROPE = {"rope_type": "default", "rope_theta": 5e5}
OLMO_YARN = OLMO_ROPE | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
# The prefix of the class name, the SIZES, and the settings that differ from transformers' defaults.
MODELS = {
    "SmolLM3-3B": ("SmolLM3", (2048, 11008, 36, 16, 4, 128256), {}),
    "OLMo-2-1B": ("Olmo2", (2048, 8192, 16, 16, 16, 100352), {"max_position_embeddings": 4096}),
    "Olmo-3-7B": (
        "Olmo3",
        (4096, 11008, 32, 32, 32, 100278),
        {
            "max_position_embeddings": 65536,
            "rope_parameters": {"sliding_attention": OLMO_ROPE, "full_attention": OLMO_YARN},
        },
    ),
    "Phi-3-mini": ("Phi3", (3072, 8192, 32, 32, 32, 32064), {}),  # without its window, which llama.cpp lacks
    "Ministral-3-3B": ("Ministral3", (3072, 9216, 26, 32, 8, 131072), {"tie_word_embeddings": True}),
    "gemma-3-270m": ("Gemma3", (640, 2048, 18, 4, 1, 262144), {"sliding_window": 512}),
    "gemma-4-E2B": (
        "Gemma4",
        (1536, 6144, 35, 8, 1, 262144),
        {
            "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    ),
    "Qwen3.5-0.8B": (
        "Qwen3_5",
        (1024, 3584, 24, 8, 2, 248320),
        {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
    "Qwen3.5-35B-A3B-4layers": ("Qwen3_5Moe", (2048, 512, 4, 16, 2, 248320), {}),  # All 40 layers would take 19 GB.
}
# A prompt is timed for the models whose layers differ most from Llama's.
PROMPTED = ("gemma-4-E2B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B-4layers")


def random_like(weight):
    """A tensor on the CPU in the format of a meta tensor. A matrix roughly keeps the size of its inputs."""
    if isinstance(weight, MXTensor):
        packed, spread = weight.packed, {"fp4_e2m1": 3, "int8": 1}[weight.elem_dtype]  # of uniformly drawn codes
        scale = 127 - round(math.log2(spread * packed.length**0.5))
        codes = torch.empty_like(packed.qdata, device="cpu")
        codes.view(torch.int64).random_(-(2**63), None)
        packed = packed._replace(qdata=codes, scale=torch.full_like(packed.scale, scale, device="cpu"))
        return wrap(packed, weight.dtype, weight.axis, weight.activations)
    if weight.dim() > 1:
        return torch.randn(weight.shape) / weight.shape[-1] ** 0.5
    # Larger norms would make Gemma 4's unscaled attention so sharp that rounding errors grow from layer to layer.
    return torch.full(weight.shape, 0.1 if len(weight) > 1 else 1.0)


def random_model(name):
    prefix, sizes, others = MODELS[name]
    settings = dict(zip(SIZES, sizes, strict=True), bos_token_id=0, eos_token_id=0, **copy.deepcopy(others))
    model_class = getattr(transformers, f"{prefix}ForCausalLM")
    with accelerate.init_empty_weights():
        model = model_class._from_config(model_class.config_class(**settings), dtype=torch.float32)
    model.tie_weights()
    quantize_(pack_head_(model), "mxfp4")
    if hasattr(model.model, "embed_tokens_per_layer"):  # It is half of the model, and a token reads one row of it.
        quantize_(model, "mxfp4", lambda _, fqn: fqn.endswith("embed_tokens_per_layer"))
    torch.manual_seed(0)
    state = {name: random_like(tensor) for name, tensor in model.state_dict().items()}
    model.requires_grad_(False).load_state_dict(state, assign=True)
    model.tie_weights()
    return model.eval()


def byte_tokenizer():
    """A byte-level BPE with a single merge. A GGUF file fills the rest of the vocabulary with placeholders."""
    tokens = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [("t", "h")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@torch.inference_mode()
def main(options):
    peers = [peer for peer in map(LlamaBench, options.llama_bench) if not peer.is_ik]
    decoding, prompts = [], []
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name in options.names:
                comparison = Comparison(name, random_model(name), byte_tokenizer(), peers, Path(folder, "m.gguf"), 3)
                decoding.append(comparison.decoding(context=16, tokens=16))
                if name in PROMPTED:
                    prompts.append(comparison.prompt(512))
                del comparison
    finally:  # An error in one model does not lose the earlier ones' figures.
        print_rows("families-decoding", decoding)
        print_rows("families-prompts", prompts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", default=list(MODELS), metavar="NAME", help=f"by default all of: {', '.join(MODELS)}")
    add("--llama-bench", action="append", default=[], metavar="PATH", help="llama.cpp's; ik_llama.cpp's is left out")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}; use any of {', '.join(MODELS)}")
    quiet_transformers()
    print(machine())
    main(options)
