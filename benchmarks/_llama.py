"""Timing a build of llama.cpp or ik_llama.cpp through its `llama-bench`, on torch's number of threads."""

import json
import re
import subprocess
from pathlib import Path

import torch


class LlamaBench:
    """Each method gives tokens a second for each repetition. Weights are repacked, and the cache is float16."""

    def __init__(self, program: str) -> None:
        self.program = program
        usage = subprocess.run([program, "--help"], capture_output=True, text=True)
        self.is_ik = "--run-time-repack" in usage.stdout + usage.stderr
        self.name = "ik_llama.cpp" if self.is_ik else "llama.cpp"
        # With and without flash attention. ik_llama.cpp keeps its default, since its CPU kernels are written for that.
        self.settings = ["-rtr 1"] if self.is_ik else ["-fa 0", "-fa 1"]

    def prompt(self, gguf: Path, setting: str, tokens: int, repeats: int) -> list[float]:
        unwarmed = int(self.is_ik)  # It warms up on a single token, so its first repetition is left out.
        return self._run(gguf, f"{setting} -p {tokens} -n 0 -r {repeats + unwarmed}")[unwarmed:]

    def decoding(self, gguf: Path, setting: str, context: int, tokens: int, repeats: int) -> list[float]:
        if self.is_ik:  # It reads the prompt again for each repetition.
            return self._run(gguf, f"{setting} -p 0 -n 0 -gp {context},{tokens} -r {repeats if context <= 512 else 1}")
        return self._run(gguf, f"{setting} -p 0 -n {tokens} -d {context} -r {repeats}")

    def _run(self, gguf: Path, flags: str) -> list[float]:
        command = [self.program, "-m", str(gguf), "-t", str(torch.get_num_threads()), "-o", "json", *flags.split()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not (samples := re.search(r'"samples_ts": (\[.*?\])', result.stdout)):  # Logs may surround the JSON.
            raise RuntimeError(f"{' '.join(command)} gave no timings:\n{result.stderr[-1000:]}")
        return json.loads(samples[1])
