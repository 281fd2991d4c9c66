"""Whole models through `quantize_` alone, beside dense ones: python benchmarks/models.py [bert] [minilm] [vit] ...

A cell gives the speed over dense float32, and then the relative error of the output. Every linear layer and convolution
is packed, unless it is tied to an embedding or packing would enlarge it. torch's dynamic int8 covers linear layers
only. The models are downloaded from the Hugging Face Hub.
"""

import argparse
import copy
import functools
import pydoc_data.topics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from _timing import machine, print_table, quiet_transformers, race
from torch import Tensor, nn

from mxquant import MXConfig, quantize_

CONFIGS = {
    "MXINT8": MXConfig(elem_dtype="int8"),
    "MXINT8, int8 activations": MXConfig(elem_dtype="int8", activation_dtype="int8"),
    "MXFP4": MXConfig(),
}
DYNAMIC = "torch's dynamic int8"


def text(name: str, count: int) -> dict[str, Tensor]:
    """Sequences of 128 tokens from Python's own manual."""
    prose = " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(prose, verbose=False, return_tensors="pt").input_ids
    return {"input_ids": ids[0, : count * 128].view(count, 128)}


def images(name: str, count: int) -> dict[str, Tensor]:
    """Random images of 224 x 224 with as much contrast at each scale, as photographs have."""
    layers = [
        F.interpolate(torch.randn(count, 3, size, size), 224, mode="bilinear") for size in (3, 7, 14, 28, 56, 112)
    ]
    return {"pixel_values": sum(layers) / len(layers)}


def audio(name: str, count: int) -> dict[str, Tensor]:
    """30 seconds of tones in noise for Whisper's encoder, and 32 tokens for its decoder."""
    seconds = torch.arange(30 * 16000) / 16000
    tones = torch.sin(torch.rand(count, 1) * 3000 * seconds + 200 * torch.sin(3 * seconds)) * torch.sin(7 * seconds)
    sounds = 0.3 * tones + 0.01 * torch.randn_like(tones)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(list(sounds.numpy()), sampling_rate=16000, return_tensors="pt").input_features
    return {"input_features": features, "decoder_input_ids": text(name, count)["input_ids"][:, :32]}


class Case(NamedTuple):
    name: str
    inputs: Callable[[str, int], dict[str, Tensor]]
    loader: Any = transformers.AutoModel


CASES = {
    "bert": Case("google-bert/bert-base-uncased", text),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", text),
    "vit": Case("google/vit-base-patch16-224", images, transformers.AutoModelForImageClassification),
    "whisper": Case("openai/whisper-tiny", audio),
    "resnet": Case("microsoft/resnet-50", images, transformers.AutoModelForImageClassification),
}


def contenders(dense: nn.Module) -> dict[str, nn.Module]:
    models = {"float32": dense, "bfloat16": copy.deepcopy(dense).bfloat16()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated it.
        models[DYNAMIC] = torch.ao.quantization.quantize_dynamic(dense, {nn.Linear})
    for name, config in CONFIGS.items():
        models[name] = copy.deepcopy(dense)
        quantize_(models[name], config, lambda module, fqn: isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d))
    return models


def output(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The logits, or the last hidden state."""
    return model(**{name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()})[0]


def measure(case: Case, batch: int) -> list[object]:
    models = contenders(case.loader.from_pretrained(case.name, dtype=torch.float32).eval())
    torch.manual_seed(0)
    inputs = case.inputs(case.name, batch)
    runs = {name: functools.partial(output, model, inputs) for name, model in models.items()}
    with torch.inference_mode():
        outputs = {name: run().float() for name, run in runs.items()}
        times = race(runs)
    exact, seconds = outputs.pop("float32"), times["float32"]
    errors = {name: float((y - exact).norm() / exact.norm()) for name, y in outputs.items()}
    return [case.name.partition("/")[2], *(f"{seconds / times[name]:.2f} ({e:.2g})" for name, e in errors.items())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--batch", type=int, default=1, choices=range(1, 9), help="the number of inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(CASES):
        parser.error(f"unknown model {unknown.pop()!r}; use any of {', '.join(CASES)}")
    quiet_transformers()
    print(machine())
    rows = (measure(CASES[key], arguments.batch) for key in arguments.models)
    print_table(["Model", "bfloat16", DYNAMIC, *CONFIGS], rows, "models")
