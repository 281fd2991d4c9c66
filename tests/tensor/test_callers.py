"""An op's result depends on its operands, except under the few functions of torch that `callers` lists."""

import ast
import importlib.util
import pathlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import mxquant
from mxquant import MXConfig, MXTensor, quantize_
from mxquant.tensor.integrations import callers

LISTED = sorted(set().union(*(value for value in vars(callers).values() if isinstance(value, set))))


def qualified_names(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield from qualified_names(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.Lambda):
            yield (name := prefix + getattr(child, "name", "<lambda>"))
            yield from qualified_names(child, f"{name}.<locals>.")
        else:
            yield from qualified_names(child, prefix)


@pytest.mark.parametrize("listed", LISTED)
def test_torch_still_has_each_listed_function(listed):
    module, name = listed.split(":")
    source = pathlib.Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
    assert name in qualified_names(ast.parse(source))


def test_no_other_module_reads_the_call_stack():
    sources = pathlib.Path(mxquant.__file__).parent.rglob("*.py")
    words = "walk_stack", "currentframe", "_getframe", "inspect.stack"
    assert [path.name for path in sources if any(word in path.read_text() for word in words)] == ["callers.py"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_users_code_gets_dense_zeros_beneath_torchs_functions(tmp_path):
    x, made = torch.randn(8, 64), []

    class Layer(nn.Linear):
        def state_dict(self):
            made.append(torch.zeros_like(self.weight).add_(x))
            return {"x": made[-1]}

        def load_state_dict(self, state):
            made.append(self.weight.new_zeros(8, 64).add_(x))

        def _apply(self, *args, **kwargs):
            made.append(torch.empty_like(self.weight).copy_(x))
            return super()._apply(*args, **kwargs)

    quantize_(layer := Layer(64, 8), MXConfig())
    dcp.save({"layer": layer}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"layer": layer}, checkpoint_id=tmp_path, no_dist=True)
    layer.to_empty(device="cpu")
    assert isinstance(layer.weight, MXTensor) and len(made) == 4
    assert all(type(t) is torch.Tensor and torch.equal(t, x) for t in made)
