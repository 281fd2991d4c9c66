"""Timing a build of llama.cpp or ik_llama.cpp through its `llama-bench`, on torch's number of threads."""

import json
import os
import re
import statistics
import subprocess
from pathlib import Path

import torch

# `hf.fuse_` moves mxquant's weights to huge pages. This has malloc, from glibc 2.35 on, do the same for the peers'.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class LlamaBench:
    """Each method gives tokens a second for each repetition. Weights are repacked, and the cache is float16."""

    def __init__(self, program: str) -> None:
        self.program = program
        usage = subprocess.run([program, "--help"], capture_output=True, text=True)
        self.is_ik = "--run-time-repack" in usage.stdout + usage.stderr
        self.name = "ik_llama.cpp" if self.is_ik else "llama.cpp"

    def prompt(self, gguf: Path, tokens: int, repeats: int) -> list[float]:
        unwarmed = int(self.is_ik)  # It warms up on a single token, so its first repetition is left out.
        return self._run(gguf, f"-p {tokens} -n 0 -r {repeats + unwarmed}")[unwarmed:]

    def decoding(self, gguf: Path, context: int, tokens: int, repeats: int) -> list[float]:
        if not self.is_ik:
            return self._run(gguf, f"-p 0 -n {tokens} -d {context} -r {repeats}")
        if context > 1024:  # It reads the prompt again for each repetition, so a long one gets one longer repetition.
            tokens, repeats = tokens * repeats, 1
        return self._run(gguf, f"-p 0 -n 0 -gp {context},{tokens} -r {repeats}")

    def _run(self, gguf: Path, flags: str) -> list[float]:
        """The faster of llama.cpp's two attention settings. ik_llama.cpp's kernels are written for its default."""
        settings = f"-t {torch.get_num_threads()} -o json -mmp 0 {'-rtr 1' if self.is_ik else '-fa 0,1'} {flags}"
        command = [self.program, "-m", str(gguf), *settings.split()]
        result = subprocess.run(command, env=os.environ | HUGE_PAGES, capture_output=True, text=True, errors="replace")
        samples = re.findall(r'"samples_ts": (\[.*?\])', result.stdout)  # Logs may surround the JSON.
        if result.returncode or not samples:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-1000:]}")
        return max((json.loads(each, parse_int=float) for each in samples), key=statistics.median)
