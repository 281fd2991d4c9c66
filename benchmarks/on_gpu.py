"""Everything that needs a GPU, in under 6 minutes and with no network: build, check, benchmark, sweep and profile.

It makes do with the packages and tools that it finds, and says what it left out.
Run it in a clone. It builds the libraries into the clone's mxquant/ folder, and keeps each step's output in --logs.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from sass import find_tool

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "on-gpu"
# Seconds for each stage, which also gets what earlier ones left. Their sum is the limit of the whole command.
LIMITS = {"build": 120, "checks": 110, "benchmark": 70, "sweep": 30, "profile": 20}
# The steps of these stages run side by side. The others time the GPU, so they take turns.
PARALLEL = {"build", "checks"}
PACKAGES = ("torch", "torchao", "pytest")
# Whole workflows run under memcheck too. The other tools would take too long.
WORKFLOWS = "tests/backends/test_cuda_workflows.py", "tests/backends/test_cuda_layers.py"
# Small inputs that still reach every kernel, tail and alignment.
SANITIZED_FILES = (
    "backends/test_cuda_kernels",
    "backends/test_cuda_products",
    "backends/test_kernels",
    "wire/test_rowwise",
)
SANITIZED = "self_check or ends_anywhere or alignment or are_exact or wrong_offsets or ragged or other_axes or rowwise"
SANITIZED += " or row_cast or larger_blocks"


@dataclass
class Step:
    name: str
    commands: list[list[object]]
    variables: dict[str, str] = field(default_factory=dict)
    lacking: str | None = None  # a tool without which the step is skipped


@dataclass
class Outcome:
    step: Step
    result: str
    seconds: float
    output: str


started: list[subprocess.Popen[bytes]] = []


def stop(process: subprocess.Popen[bytes], how: int = signal.SIGKILL) -> None:
    """Signal a step's process and all of its children."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)


def run_command(words: list[str], variables: dict[str, str], log: TextIO, deadline: float) -> str:
    if not shutil.which(words[0]):
        return f"FAILED: {words[0]} is not on PATH"
    print("$", *words, file=log, flush=True)
    process = subprocess.Popen(words, cwd=ROOT, env=variables, start_new_session=True, stdout=log, stderr=log)
    started.append(process)
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        stop(process, signal.SIGINT)  # pytest then reports the failures so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        stop(process)
        return "FAILED: out of time"
    return f"FAILED: exit status {status}" if status else "ok"


def execute(step: Step, logs: Path, deadline: float) -> Outcome:
    if step.lacking:
        return Outcome(step, f"skipped: {step.lacking} was not found", 0, "")
    start, result, log_path = time.monotonic(), "ok", logs / f"{step.name}.log"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", **step.variables}
    with log_path.open("w") as log:
        for command in step.commands:
            if (result := run_command([str(word) for word in command], variables, log, deadline)) != "ok":
                break
    return Outcome(step, result, time.monotonic() - start, log_path.read_text(errors="replace"))


def first_lacking(*tools: str) -> str | None:
    return next((tool for tool in tools if not find_tool(tool)), None)


def device_test_files() -> list[Path]:
    """The files with tests for a GPU. Others may import packages that this machine lacks."""
    pattern = re.compile(r"def \w+\([^)]*\bdevice[,)]|mark\.gpu")
    return [
        path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py")) if pattern.search(path.read_text())
    ]


def stages(rehearse: bool) -> dict[str, list[Step]]:
    python, cores = sys.executable, len(os.sched_getaffinity(0))
    pytest = [python, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark"]
    pytest += ["--continue-on-collection-errors", "-m", "not slow" if rehearse else "gpu"]
    chosen = "cuda-host" if rehearse else "not cuda-host"
    sanitized = [*pytest, *(f"tests/{name}.py" for name in SANITIZED_FILES)]
    sanitized += ["-k", f"{chosen} and ({SANITIZED})"]
    workers = ["-n", max(1, min(12, cores - 5))] if importlib.util.find_spec("xdist") else []

    def sanitizer(name: str, tool: str, tests: list[str]) -> Step:
        # Torch's own kernels are left unchecked, and each tensor gets an allocation whose ends the tool knows.
        prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--kernel-name", "kns=mxq"]
        prefix += ["--report-api-errors", "no"]  # Torch makes calls that may fail, and ours raise if they do.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
        if rehearse:
            return Step(name, [tests], variables)
        return Step(name, [prefix + tests], variables, None if shutil.which(prefix[0]) else prefix[0])

    def benchmark(name: str, script: str, *options: str) -> Step:
        small = ["--device=cpu", "--size=256"] if rehearse else []
        return Step(name, [[python, f"benchmarks/{script}.py", *options, *small]])

    build = [
        ["cmake", "-S", "kernels", "-B", BUILD, "-DMXQUANT_CUDA=ON"],
        ["cmake", "--build", BUILD, "--parallel", cores],
        ["cmake", "--install", BUILD, "--prefix", ROOT],
    ]
    doctor = [python, "-m", "mxquant", "doctor"]
    machine_code = Step(
        "machine-code", [[python, "benchmarks/sass.py"]], lacking=first_lacking("cuobjdump", "nvdisasm")
    )
    tools = ("memcheck",) if rehearse else ("memcheck", "racecheck", "synccheck")
    return {
        "build": [Step("build", build)],
        "checks": [
            Step("doctor", [doctor]),
            machine_code,
            Step("tests", [[*pytest, "--durations=10", *device_test_files(), "-k", chosen, *workers]]),
            *(sanitizer(tool, tool, sanitized) for tool in tools),
            sanitizer("workflows", "memcheck", [*pytest, *WORKFLOWS, "-k", chosen]),
        ],
        "benchmark": [benchmark("products", "gpu"), benchmark("casts", "gpu_casts"), benchmark("layers", "gpu_layers")],
        "sweep": [benchmark("sweep", "gpu", "--sweep")],
        "profile": [benchmark("profile", "gpu", "--profile")],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=BUILD / "logs", help="default: build/on-gpu/logs")
    parser.add_argument("--only", nargs="+", choices=LIMITS, default=LIMITS, help="run just these stages")
    parser.add_argument("--rehearse", action="store_true", help="try this script out on a machine with no GPU")
    args = parser.parse_args()
    if absent := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        parser.error(f"{', '.join(absent)} cannot be imported; docs/cuda.md says what this command needs")
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not args.rehearse and subprocess.run(has_gpu).returncode:
        parser.error("torch sees no CUDA device; --rehearse tries the steps out without one")

    args.logs.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    deadline = time.monotonic()
    for stage, steps in stages(args.rehearse).items():
        deadline += LIMITS[stage]
        if stage not in args.only:
            continue
        print(f"== {stage}", flush=True)
        with ThreadPoolExecutor(len(steps) if stage in PARALLEL else 1) as pool:
            try:
                done = list(pool.map(functools.partial(execute, logs=args.logs, deadline=deadline), steps))
            finally:
                for process in started:
                    stop(process)
        for outcome in done:
            shown = 300 if stage not in PARALLEL else 3 if outcome.result == "ok" else 15
            print(*outcome.output.splitlines()[1:][-shown:], sep="\n", flush=True)
        outcomes += done
        if stage == "build" and done[0].result != "ok":
            break

    print("\nA rehearsal: nothing ran on a GPU." if args.rehearse else "")
    for outcome in outcomes:
        print(f"{outcome.step.name:14}{outcome.seconds:5.0f} s  {outcome.result}")
    print(f"The full output is in {args.logs}.")
    return int(any(outcome.result.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
