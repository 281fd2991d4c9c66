"""Reads the CUDA library's machine code, and fails unless the fast kernels keep to their budgets. It needs no GPU."""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_90")


@dataclass(frozen=True)
class Budget:
    """What a kernel may spend on an element.

    An H200 issues 33.5e12 instructions and copies 4.2e12 bytes a second, so a cast of 16 bits to 4.25 has 20.2
    instructions at a copy's bandwidth, and 23.7 at 85% of it. A stochastic cast may take 1.1 times the nearest one's
    time, NVFP4's first pass included. A dense product takes the time of 15.7 instructions a weight, so 3 times its
    speed leaves 5.2, and twice its speed 7.9.
    """

    pattern: str  # in its mangled name
    instructions: float
    elements: int = 32  # that a thread takes, or takes in one round of a product's main loop
    loads: int = 4  # the fewest of 128 bits from global memory,
    stores: int = 1  # to global memory,
    mmas: int = 0  # and on tensor cores
    held_at: float = 0  # for a kernel that is known to be over budget, the count that it must not pass


def _tiled_cast(kind: int, stochastic: int, instructions: float, held_at: float = 0) -> Budget:
    """Along rows. NVFP4 has the kernel for e2m1, and the others the one for any element."""
    pattern = f"tiled_cast_kernel.*KindE{kind}ELb{stochastic}ELb{kind == 2:d}E.*RowSpan"
    return Budget(pattern, instructions, held_at=held_at)


def _product(dtype: int, bits: int, rows: int) -> Budget:
    pattern = f"product_kernelILi{dtype}E.*WarpTileILi{bits}ELi{rows}E"
    elements = 256 if rows == 16 and bits == 4 else 128
    instructions = {4: 3.2, 6: 4.5, 8: 5.5}[bits] + (rows > 16)
    loads = 4 if bits == 6 else 8  # The copies of 6-bit codes are narrower, so only those of x count.
    return Budget(pattern, instructions, elements, loads, stores=0, mmas=elements * rows // 64)


BUDGETS = {
    "MXFP4 cast, bfloat16": Budget("mxfp4_cast_kernelILb0E", 12),
    "MXFP4 stochastic cast, bfloat16": Budget("mxfp4_cast_kernelILb1E", 16, held_at=16.5),
    "MXFP4 dequantize, bfloat16": Budget("mxfp4_dequantize_kernel", 12, loads=1, stores=4),
    "cast": _tiled_cast(0, 0, 22),
    "stochastic cast": _tiled_cast(0, 1, 21),
    "Hadamard cast": _tiled_cast(1, 0, 23.5),
    "Hadamard stochastic cast": _tiled_cast(1, 1, 25, held_at=31),
    "NVFP4 cast, first pass": Budget("tiled_amax_kernel", 12, elements=64, loads=8, stores=0),
    "NVFP4 cast": _tiled_cast(2, 0, 23.5),
    "NVFP4 stochastic cast": _tiled_cast(2, 1, 24, held_at=25.5),
    "cast along columns": Budget("tiled_cast_kernel.*KindE0ELb0E.*ColumnSpan", 22),
    "dequantize along columns": Budget("tiled_dequantize_kernel.*KindE0E.*ColumnSpan", 23.5, loads=1, stores=4),
    **{
        title: Budget(f"tiled_dequantize_kernel.*KindE{kind}E.*RowSpan", 23.5, loads=1, stores=4)
        for kind, title in enumerate(("dequantize", "Hadamard dequantize", "NVFP4 dequantize"))
    },
    **{
        f"product, {bits} bits, {rows} rows, {name}": _product(dtype, bits, rows)
        for rows in (16, 64)
        for bits in (4, 6, 8)
        for dtype, name in ((1, "bfloat16"), (2, "float16"))
    },
}


@dataclass
class Instruction:
    opcode: str
    conditional: bool = False
    target: int | None = None  # the index that a branch goes to


@dataclass
class Kernel:
    name: str
    code: list[Instruction]
    registers: int
    local_bytes: int

    def loops(self) -> list[range]:
        """The spans that branches back close, innermost first."""
        branches = ((i, step.target) for i, step in enumerate(self.code) if step.target is not None)
        spans = (range(target, i + 1) for i, target in branches if target < i)
        return sorted(spans, key=len)

    def longest_path(self, span: range) -> list[str]:
        """The opcodes on the longest way through `span`, with each loop run once. That is its worst format's way.

        A product rescales its sums in few rounds, so there the way round that code is taken, which its shuffles mark.
        """
        paths: dict[int, list[str]] = {}
        for i in reversed(span):
            step = self.code[i]
            ways = [paths.get(i + 1, [])] if step.conditional or step.opcode not in ("BRA", "EXIT") else [[]]
            if step.target in paths:
                rare = {self.code[j].opcode.partition(".")[0] for j in range(i, step.target)}
                ways = [paths[step.target], *([] if {"SHFL", "FMUL"} <= rare and "HMMA" not in rare else ways)]
            paths[i] = [step.opcode, *max(ways, key=len)]
        return [opcode for opcode in paths[span.start] if opcode != "NOP"]


def count(opcodes: list[str], pattern: str) -> int:
    return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)


def find_tool(name: str) -> str | Path | None:
    """A program of the CUDA toolkit, or of its PyPI package."""
    from_pypi = sorted(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}"))
    return shutil.which(name) or (from_pypi[-1] if from_pypi else None)


def run_tool(name: str, *arguments: object, cwd: str | None = None) -> str:
    program = find_tool(name)
    if program is None:
        raise FileNotFoundError(f"{name} was not found; `pip install nvidia-cuda-{name}` provides it")
    return subprocess.run([program, *map(str, arguments)], cwd=cwd, check=True, capture_output=True, text=True).stdout


def _parse(name: str, listing: str, usage: str) -> Kernel:
    code: list[Instruction] = []
    labels, branches = {}, {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)(.*)", line):
            if found[2] == "BRA" and (target := re.search(r"\((\.L\w+)\)", found[3])):
                branches[len(code)] = target[1]
            code.append(Instruction(found[2], bool(found[1]) or bool(re.match(r"\s*!?U?P\d", found[3]))))
    for index, target_label in branches.items():
        code[index].target = labels[target_label]
    used = re.search(rf"Function {re.escape(name)}:\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    if used is None:
        raise ValueError(f"cuobjdump reports no resources for {name}")
    return Kernel(name, code, int(used[1]), int(used[2]) + int(used[3]))


def read_kernels(library: Path, architecture: str) -> list[Kernel]:
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        run_tool("cuobjdump", "--extract-elf", f".{architecture}.", library.resolve(), cwd=folder)
        for cubin in sorted(Path(folder).iterdir()):
            usage = run_tool("cuobjdump", "--dump-resource-usage", cubin)
            sections = re.split(r"^\.text\.(\S+):$", run_tool("nvdisasm", "--print-code", cubin), flags=re.MULTILINE)
            kernels += [_parse(name, text, usage) for name, text in zip(sections[1::2], sections[2::2], strict=True)]
    return kernels


def _measure(kernel: Kernel, budget: Budget) -> tuple[list[object], list[str]]:
    """A kernel's figures, and its faults."""
    whole, loops = range(len(kernel.code)), kernel.loops()
    # A product has a loop for each number of rows and strips. The shortest one with the most mma instructions counts.
    main_loop = max(loops, key=lambda loop: count([kernel.code[i].opcode for i in loop], "HMMA"), default=whole)
    path = kernel.longest_path(main_loop if budget.mmas else whole)
    cost, faults = len(path) / budget.elements, []
    stores, mmas = count(path, r"STG\.E.*\.128"), count(path, "HMMA")
    # In a product, other warps than those of the main loop load the operands.
    opcodes = [step.opcode for step in kernel.code]
    loads = count(opcodes, r"LDGSTS\.E.*\.128") if budget.mmas else count(path, r"LDG\.E.*\.128")
    if cost > (most := budget.held_at or budget.instructions):
        faults.append(f"{cost:.2f} instructions an element is over the budget of {most}")
    if loads < budget.loads or stores < budget.stores:
        faults.append(f"{loads} and {stores} 128-bit loads and stores instead of {budget.loads} and {budget.stores}")
    if mmas != budget.mmas:
        faults.append(f"{mmas} tensor-core instructions instead of {budget.mmas}")
    # From sm_90 on, a product waits for the previous kernel in three places: for offsets, and in each kind of warp.
    waits = [i for i, opcode in enumerate(opcodes) if opcode == "ACQBULK"]
    if waits and (count(opcodes[: waits[0]], "LDG") or count(opcodes[: waits[-1]], "LDGSTS")):
        faults.append("a load was moved before the wait for the previous kernel")
    if loops and not budget.mmas:
        faults.append("a loop makes the instruction count meaningless")
    allowed = f"{budget.instructions}{', missed' * (cost > budget.instructions)}"
    return [f"{cost:.1f}", allowed, loads, stores, mmas, kernel.registers], faults


def review(kernels: list[Kernel]) -> tuple[list[str], list[str]]:
    """A table of the fast kernels, and whatever is wrong with them or any other."""
    table = [
        "| kernel | instructions an element | budget | 128-bit loads | 128-bit stores | mma | registers |",
        "|---|---|---|---|---|---|---|",
    ]
    spilling = (k for k in kernels if k.local_bytes or count([step.opcode for step in k.code], "LDL|STL"))
    faults = [f"{kernel.name} spills or uses local memory" for kernel in spilling]
    for title, budget in BUDGETS.items():
        kernel = next((kernel for kernel in kernels if re.search(budget.pattern, kernel.name)), None)
        if kernel is None:
            faults.append(f"{title}: no kernel is named {budget.pattern}")
            continue
        figures, found = _measure(kernel, budget)
        table.append(f"| {' | '.join(map(str, [title, *figures]))} |")
        faults += [f"{title}: {fault}" for fault in found]
    return table, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", type=Path, help="default: the installed libmxquant_cuda.so")
    library, failed = parser.parse_args().library, False
    for architecture in ARCHITECTURES:
        try:
            if library is None:
                from mxquant.backends import abi

                library = abi.find("cuda")
            kernels = read_kernels(library, architecture)
        except subprocess.CalledProcessError as error:
            parser.error(f"no {architecture} code could be read from {library}: {error.stderr.strip()}")
        except OSError as error:
            parser.error(str(error))
        table, faults = review(kernels)
        verdict = faults or [f"None of the {len(kernels)} kernels spills or uses local memory."]
        print(architecture, "", *table, "", *verdict, "", sep="\n")
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
