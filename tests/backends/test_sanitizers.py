import shutil
import subprocess

import pytest
from native_builds import build_cpu

from mxquant import backends

# Clang at -O0 builds and runs this several times as fast as GCC at -O1. The kernels look for GCC's macro.
FLAGS = "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D__SANITIZE_ADDRESS__"


@pytest.mark.slow
def test_cpu_kernels_run_clean_under_asan_and_ubsan(missing):
    if not (shutil.which("cmake") and shutil.which("clang++")):
        missing("the sanitizer build needs cmake and clang++")
    isas = [name for name in backends.cpu_backends()[0] if name != "reference"]
    assert isas, backends.cpu_backends()[1]
    options = ["-DCMAKE_CXX_COMPILER=clang++", f"-DCMAKE_CXX_FLAGS={FLAGS}", f"-DMXQUANT_ISAS={';'.join(isas)}"]
    done = subprocess.run(build_cpu("clang-sanitizers", options, ["sweep"]) / "sweep", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split(":")[0] for line in done.stdout.splitlines()] == isas
