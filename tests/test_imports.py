"""What the package imports, and what a new process pays for. `lint-imports` checks the layers."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mxquant
from mxquant import _torch_private, wire
from mxquant.formats import Format

PACKAGE = Path(mxquant.__file__).parent


def test_torchs_private_names_stay_in_one_file():
    private = re.compile(
        r"^(?:from )?(?:torch|Tensor|aten)(?:\.\w+)*\._(?!_)|\._(?:parameters|buffers|modules|orig_mod)\b"
    )
    users = set()
    for path in PACKAGE.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        if any(private.search(ast.unparse(node)) for node in nodes if isinstance(node, ast.Attribute | ast.ImportFrom)):
            users.add(path.name)
    assert users == {"_torch_private.py"}


def test_a_private_name_that_is_gone_has_a_fallback_or_a_clear_error():
    assert _torch_private._find("_C._gone", len) is len
    with pytest.raises(RuntimeError, match=r"needs _C\._gone, which torch .* lacks"):
        _torch_private._find("_C._gone")()


def test_nothing_but_interop_uses_torchaos_prototypes():
    assert {path.name for path in PACKAGE.rglob("*.py") if "torchao.prototype" in path.read_text()} == {"interop.py"}


def test_public_names_are_lazy_and_visible_to_type_checkers():
    declared = re.findall(r"import \w+ as (\w+)", (PACKAGE / "__init__.py").read_text())
    for name in mxquant.__all__:
        assert name in declared and name in dir(mxquant)
        assert getattr(mxquant, name).__name__ == name
    with pytest.raises(AttributeError, match="no attribute 'quantise_'"):
        mxquant.quantise_  # noqa: B018


def defined_ops():
    """Every op in the sources, whichever module defines it."""
    names = {
        name for path in PACKAGE.rglob("*.py") for name in re.findall(r'"([a-z_]+)\((?:Tensor|{)', path.read_text())
    }
    assert names >= {"cast", "dequantize", "decode_rows", "linear_gradients"}
    return names


NEW_PROCESS = """
import sys
import torch
import mxquant

def loaded(*names):
    return [name for name in names if name in sys.modules]

assert not loaded("torchao", "transformers", "torch._dynamo"), "import mxquant is not light"
for name in sys.argv[2:]:
    getattr(torch.ops.mxquant, name)
mxquant.wire, mxquant.comm
assert not loaded("torchao", "transformers"), "wire or comm is not light"

state, x, output, qdata = torch.load(sys.argv[1], weights_only=True)
assert torch.equal(state["weight"].qdata, qdata)
assert torch.equal(torch.nn.functional.linear(x, state["weight"], state["bias"]), output)
assert not loaded("transformers")
"""


@pytest.mark.processes
def test_a_new_process_is_light_and_quiet_and_loads_saved_weights(tmp_path):
    layer, x = nn.Linear(70, 8), torch.randn(3, 70)
    mxquant.quantize_(layer, mxquant.MXConfig())
    torch.save((layer.state_dict(), x, layer(x).detach(), layer.weight.qdata.clone()), tmp_path / "layer.pt")
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path / "layer.pt", *defined_ops()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent, timeout=900)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.processes
def test_the_support_for_transformers_imports_quietly(hf):
    command = [sys.executable, "-c", "import mxquant.hf"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent, timeout=900)
    assert (result.returncode, result.stderr) == (0, "")


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 32)
        mxquant.quantize_(self.layer, mxquant.MXConfig())

    def forward(self, x):
        matrix, experts = mxquant.ops.cast(x, Format()), mxquant.ops.cast(x.view(2, 16, 64), Format())
        y = self.layer(x)
        return (
            y,
            mxquant.ops.matmul(y, matrix),
            mxquant.ops.grouped(x.view(2, 16, 64), experts, None, True, None),
            wire.mx4_to_float(wire.fp32_to_mx4(x)),
            wire.fp8_rowwise_to_float(wire.float_to_fp8_rowwise(x)),
            wire.dequantize_mx(wire.quantize_mx(x.flatten(), [2016, 32]), [2016, 32]),
            *torch.ops.mxquant.linear_gradients(y, x, x, 1, True, Format().spec, False),
        )


DEPLOYED = """
import os, sys
import torch
import mxquant

os.chdir(sys.argv[1])
x, expected = torch.load("io.pt")
torch.testing.assert_close(tuple(torch._inductor.aoti_load_package("aoti.pt2")(x)), expected)
torch.testing.assert_close(torch.export.load("decomposed.pt2").module()(x), expected)
assert "torchao" not in sys.modules
torch.testing.assert_close(torch.export.load("exported.pt2").module()(x), expected)
"""


@pytest.mark.slow
def test_importing_is_enough_for_exported_and_compiled_programs(tmp_path):
    model, x = EveryOp().requires_grad_(False), torch.randn(32, 64)
    program = torch.export.export(model, (x,))
    decomposed = program.run_decompositions()
    released = json.loads((PACKAGE.parent / "tests/release/2518dcc/surface.json").read_text())["ops"]
    assert set(re.findall(r"ops\.mxquant\.(\w+)", decomposed.graph_module.code)) >= released.keys()
    torch.save((x, model(x)), tmp_path / "io.pt")
    torch.export.save(program, tmp_path / "exported.pt2")
    torch.export.save(decomposed, tmp_path / "decomposed.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "aoti.pt2"))
    command = [sys.executable, "-c", DEPLOYED, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent, timeout=900)
    assert result.returncode == 0, result.stderr
