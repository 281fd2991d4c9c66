"""The time of `mxquant quantize` with no options, in dense float32 passes over 4,096 tokens."""

import argparse
import tempfile
import time

import torch
import transformers
from _command import mxquant
from _timing import machine, print_table


@torch.no_grad()
def dense_pass(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    first, *windows = torch.randint(model.config.vocab_size, (9, 1, 512))
    model(first)
    start = time.perf_counter()
    for window in windows:
        model(window, use_cache=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    transformers.utils.logging.disable_progress_bar()
    dense = dense_pass(name)
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = mxquant("quantize", name, folder)
    print(machine())
    print_table(["Seconds", "One dense pass", "Passes", "Peak GB"], [[seconds, dense, seconds / dense, peak / 1e9]])
