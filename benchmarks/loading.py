"""Peak memory and time of loading a model as MXFP4, and a deeper copy of it: python benchmarks/loading.py (Linux)"""

import copy
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from _timing import machine, print_table, quiet_transformers
from transformers import LlamaForCausalLM

from mxquant import hf, quantize_
from mxquant.quantize import model_bytes

MODEL, DEEPER = "HuggingFaceTB/SmolLM2-360M-Instruct", 4


def status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def measure(name: str, in_one_step: bool) -> list[object]:
    quiet_transformers()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    resident, start = status("VmRSS"), time.perf_counter()
    if in_one_step:
        model = hf.load(name, "mxfp4")
    else:
        quantize_(model := LlamaForCausalLM.from_pretrained(name, use_kernels=False), "mxfp4")
    seconds = time.perf_counter() - start
    # from_pretrained leaves dense weights in the file until their first use.
    sum(float(weight.detach().max()) for weight in model.parameters() if type(weight) is torch.nn.Parameter)
    dense = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    return [*(round(size / 1e6) for size in (dense, model_bytes(model), status("VmHWM") - resident)), f"{seconds:.1f}"]


def write_deeper(folder: str) -> None:
    """This also reads the model into the page cache, where the deeper copy will be too."""
    model = LlamaForCausalLM.from_pretrained(MODEL)
    model.model.layers += [copy.deepcopy(layer) for _ in range(DEEPER - 1) for layer in model.model.layers]
    model.config.num_hidden_layers *= DEEPER
    model.save_pretrained(folder)
    os.sync()  # or the disk is still being written during the runs


if __name__ == "__main__":
    quiet_transformers()
    print(machine())
    new_processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as deeper, new_processes:
        write_deeper(deeper)
        runs = {
            "SmolLM2-360M, `from_pretrained` and `quantize_`": (MODEL, False),
            "SmolLM2-360M, `hf.load`": (MODEL, True),
            f"The same with {DEEPER} times the layers": (deeper, True),
        }
        rows = ([label, *new_processes.submit(measure, *run).result()] for label, run in runs.items())
        print_table(["Model", "Dense MB", "Packed MB", "Peak MB", "Seconds"], rows, "loading")
