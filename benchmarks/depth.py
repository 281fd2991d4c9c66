"""Peak memory of `mxquant quantize` on random checkpoints of few layers and of ten times as many. Linux only."""

import tempfile
from pathlib import Path

import torch
import transformers
from _command import mxquant
from _timing import machine, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTHS, TOKENS = (6, 60), 2048


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6


def row(depth: int) -> list[object]:
    config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=depth)
    with tempfile.TemporaryDirectory() as folder:
        dense, packed = Path(folder, "dense"), Path(folder, "packed")
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(dense)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(dense)
        seconds, peak = mxquant("quantize", dense, packed, "--calibration-tokens", TOKENS)
        return [depth, round(megabytes(dense)), round(megabytes(packed)), round(peak / 1e6), round(seconds)]


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    print(machine())
    print_table(["Layers", "Dense MB", "Packed MB", "Peak MB", "Seconds"], map(row, DEPTHS))
