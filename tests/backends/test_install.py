"""Installing from a wheel and from a git URL with no compiler, and running the main job outside the clone."""

import functools
import os
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from native_builds import ROOT
from tiny_models import tiny

from mxquant import backends, quantize_

pytestmark = pytest.mark.slow

NATIVE = [name for name in backends.cpu_backends()[0] if name != "reference"]
WORDS = [f"w{index}" for index in range(96)]
GENERATE = ("mxquant", "generate", "dense", "w5 w6", "--raw", "--max-new-tokens", "6", "--head", "dense")


def run(*command, cwd=None, status=0, **variables):
    """Returns the output. The command has no terminal, and none of this process's settings for mxquant."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MXQUANT_", "PYTHONPATH"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, start_new_session=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def user(tmp_path):
    """Runs commands in a new virtual environment, which borrows every package of this one but mxquant."""
    home, borrowed = tmp_path / "venv", tmp_path / "borrowed"
    venv.create(home, symlinks=True)
    borrowed.mkdir()
    for package in Path(sysconfig.get_path("platlib")).iterdir():
        if "mxquant" not in package.name:
            (borrowed / package.name).symlink_to(package)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    path = f"{home / 'bin'}:{os.environ['PATH']}"
    return functools.partial(run, cwd=tmp_path, PATH=path, CXX="/no/such/c++", CUDACXX="/no/such/nvcc")


@pytest.fixture
def answer(oracle, tmp_path):
    """Saves a small model as `dense`. Returns how it continues "w5 w6" once this process has quantized it."""
    transformers, tokenizers = oracle("transformers"), oracle("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "dense")
    model = tiny(dtype=torch.float32, initializer_range=0.5, eos_token_id=None)
    model.save_pretrained(tmp_path / "dense")
    quantize_(model, "mxint8")  # what the command chooses for a small model
    tokens = model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=False)[0, 2:]
    return " ".join(WORDS[token] for token in tokens)


def test_the_wheel_that_clang_builds(user, answer, missing, tmp_path):
    if not shutil.which("clang++"):
        missing("clang++ is not on PATH")
    log = run(ROOT / "scripts" / "build-wheel", tmp_path / "dist", CXX="clang++", MXQUANT_CUDA="OFF")
    assert "compiler identification is Clang" in log
    (wheel,) = (tmp_path / "dist").iterdir()
    assert "-py3-none-" in wheel.name and "manylinux_2_17_" in wheel.name
    assert {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"mxquant"}

    user("python", "-m", "pip", "install", "--no-index", f"{wheel}[hf]")
    output = user(*GENERATE)
    assert answer in output and "Warning" not in output
    doctor = user("mxquant", "doctor")
    assert f"in {tmp_path / 'venv'}" in doctor and f"CPU backend {NATIVE[0]} (in use)" in doctor

    # The numeric tests of each instruction set. Without the clone's root on the path, they import the installed copy.
    files = ["backends/test_kernels.py", "ops", "wire/test_rowwise.py", "hf/test_fusing.py"]
    options = ["-q", "-p", "no:cacheprovider", "-o", "pythonpath=tests", "-k", " or ".join(NATIVE)]
    user("python", "-m", "pytest", *options, *(ROOT / "tests" / file for file in files))


def test_a_git_url(user, answer, missing, tmp_path):
    if not shutil.which("git"):
        missing("git is not on PATH")
    # A repository of the working tree, so that uncommitted changes are tested too.
    repository = tmp_path / "repository"
    git = ["git", f"--git-dir={repository}"]
    run(*git, "init", "--bare")
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--no-gpg-sign", "-m", "a")

    log = user("python", "-m", "pip", "install", "-v", f"mxquant[hf] @ git+file://localhost{repository}")
    assert "mxquant is built without its CPU kernels" in log
    output = user(*GENERATE)
    assert answer in output
    for text in output, user("mxquant", "doctor", status=1):
        assert "far slower" in text and "no working C++17 compiler was found" in text
