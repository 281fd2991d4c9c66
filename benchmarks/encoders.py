"""What `hf.quantize` with no options does to models that are not language models: python benchmarks/encoders.py

Each row compares outputs with the dense float32 model's: the embeddings of 64 sentences, the logits for 16 crops of a
photograph, or Whisper's logits for 64 tokens over synthetic sound. The models are downloaded from the Hugging Face Hub.
The script fails if an embedding of all-MiniLM-L6-v2 has a cosine under 0.995 to the dense one.
"""

import pydoc_data.topics
import re
from typing import Any

import matplotlib.cbook
import matplotlib.image
import torch
import torch.nn.functional as F
import transformers
from _timing import print_table, quiet_transformers
from models import CASES, audio
from torch import Tensor

from mxquant import hf
from mxquant.quantize import model_bytes

LEAST_COSINE = 0.995


def sentences(name: str) -> dict[str, Tensor]:
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = sorted(set(re.findall(r"[A-Z][a-z ,]{10,200}\.", prose)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(found[:: len(found) // 64][:64], padding=True, return_tensors="pt"))


def crops(name: str) -> dict[str, Tensor]:
    """Parts of the photograph that comes with matplotlib."""
    photo = matplotlib.image.imread(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    parts = [photo[y : y + 360, x : x + 360] for y in range(0, 241, 80) for x in range(0, 151, 50)]
    return dict(transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(parts, return_tensors="pt"))


INPUTS = {"minilm": sentences, "vit": crops, "resnet": crops, "whisper": lambda name: audio(name, 2)}


@torch.no_grad()
def outputs(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """A row of logits for each image or token, or the mean of each sentence's hidden states."""
    output = model(**inputs)
    if "logits" in output:
        return output.logits.flatten(0, -2)
    return (output.last_hidden_state * inputs["attention_mask"][..., None]).sum(1)


def measure(key: str) -> list[str]:
    torch.manual_seed(0)
    name = CASES[key].name
    models, inputs = (hf.load(name, dtype="float32"), hf.quantize(name, dtype="float32")), INPUTS[key](name)
    exact, rounded = (outputs(model, inputs) for model in models)
    cosine = F.cosine_similarity(rounded, exact).min()
    if key == "minilm" and cosine < LEAST_COSINE:
        raise SystemExit(f"all-MiniLM-L6-v2 has a cosine of {cosine:.4f}, under {LEAST_COSINE}")
    kl = F.kl_div(rounded.log_softmax(-1), exact.log_softmax(-1), reduction="batchmean", log_target=True)
    sizes = [f"{model_bytes(model) / 1e6:.0f} MB" for model in models]
    return [name.partition("/")[2], *sizes, f"{cosine:.4f}", "no logits" if key == "minilm" else f"{kl:.4f}"]


if __name__ == "__main__":
    quiet_transformers()
    header = ["Model", "float32", "Packed", "Lowest cosine similarity to the dense output", "KL divergence"]
    print_table(header, map(measure, INPUTS), "encoders")
