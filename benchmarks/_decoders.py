"""The packed models and GGUF files that decoding.py times, which are kept in a folder between runs."""

import sys
from pathlib import Path

import torch
import transformers
from torch import nn

from mxquant import MXConfig, hf, quantize_

CONFIGS = {
    "mxfp4": MXConfig(),
    "mxfp4-int8-activations": MXConfig(activation_dtype="int8"),
    "mxint8": MXConfig(elem_dtype="int8"),
}


class Files:
    """One model's files. Each is made when it is first needed."""

    def __init__(self, source: str, folder: Path) -> None:
        self.source, self.name = source, Path(source).name
        self.folder = folder / self.name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def packed(self, variant: str) -> Path:
        """The checkpoint for one of CONFIGS, with an 8-bit head and embedding."""
        if not (path := self.folder / variant).exists():
            print(f"Writing {path}", file=sys.stderr)
            model = hf.load(self.source, CONFIGS[variant], dtype="float32")
            quantize_(model, CONFIGS["mxint8"], lambda _, fqn: fqn.endswith(("lm_head", "embed_tokens")))
            hf.save(model, path, "mxquant")
        return path

    def gguf(self) -> Path:
        """The same bytes as the "mxfp4" checkpoint."""
        if not (path := self.folder / "mxfp4.gguf").exists():
            hf.save(hf.load(self.packed("mxfp4"), dtype="float32"), path, "gguf", tokenizer=self.tokenizer)
        return path

    def fused(self, variant: str) -> nn.Module:
        model = hf.load(self.packed(variant), dtype="float32")
        if (summary := hf.fuse_(model)).reason:
            raise RuntimeError(summary)
        return model


def bytes_a_token(model: nn.Module, cache: transformers.Cache) -> float:
    """What decoding reads: the KV cache as it is stored, and the weights but for embeddings and unchosen experts."""
    total, config = 0.0, model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    for module in [*model.get_decoder().modules(), model.get_output_embeddings()]:
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            is_stack = chosen and weight.dim() == 3 and not isinstance(module, nn.Conv1d)
            total += weight.nbytes * (chosen / len(weight) if is_stack else 1)
    stored = (vars(layer).get(name) for layer in cache.layers for name in ("keys", "values"))
    return total + sum(rows.nbytes for rows in stored if isinstance(rows, torch.Tensor))
