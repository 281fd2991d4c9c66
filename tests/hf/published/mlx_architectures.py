"""Convert a tiny model of each architecture that the MLX reader accepts, and compare its logits with mlx-lm's own.

    python tests/hf/published/mlx_architectures.py [MODEL_TYPE ...]

It needs mlx-lm, as make.py does. Run it on an architecture before you add that to `_KEPT_BY_MLX` in hf/families.
"""

import sys
import tempfile
from pathlib import Path

import torch
from make import IDS, dense_model, with_mlx

from mxquant import hf
from mxquant.hf.formats import mlx

EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=64)
CHANGES = {
    "cohere2": dict(num_hidden_layers=4),
    "gemma3_text": dict(num_hidden_layers=6),
    "glm4_moe": dict(EXPERTS, n_routed_experts=4, num_hidden_layers=2),
    "olmoe": dict(EXPERTS, num_experts=3),
    "qwen2_moe": dict(EXPERTS, num_experts=3, shared_expert_intermediate_size=64),
}


def difference(model_type):
    """The relative difference of the logits."""
    with tempfile.TemporaryDirectory() as scratch:
        dense, out = Path(scratch, "dense"), Path(scratch, "out")
        dense_model(model_type, intermediate_size=64, **CHANGES.get(model_type, {})).save_pretrained(dense)
        theirs = with_mlx(dense, out)[1]["logits"]
        with torch.no_grad():
            ours = hf.load(out, dtype=torch.float32)(IDS).logits
    return float((ours - theirs).norm() / theirs.norm())


if __name__ == "__main__":
    mlx.MODEL_TYPES = tuple(sys.argv[1:]) or mlx.MODEL_TYPES
    differences = {model_type: difference(model_type) for model_type in mlx.MODEL_TYPES}
    print(*(f"{model_type}: {value:.1e}" for model_type, value in differences.items()), sep="\n")
    sys.exit(not all(value < 1e-3 for value in differences.values()))
