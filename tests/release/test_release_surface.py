"""The documented surface of the latest release, as its surface.json has it. It may grow, but not shrink or change."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from release_records import describe_name, describe_parser, parameters, parser_of, result_members

import mxquant

RELEASES = Path(__file__).parent
SURFACE = json.loads((RELEASES / "2518dcc" / "surface.json").read_text())
NEED_TRANSFORMERS = {"mxquant.hf", "generate", "chat", "quantize", "eval", "2518dcc/fuse_summary"}


# Defaults that have changed, each with its upgrade step in CHANGELOG.md.
for command in "generate", "chat":
    SURFACE["commands"][command]["flags"]["--temperature"]["default"] = None
    SURFACE["commands"][command]["flags"]["--dtype"]["default"] = None  # still float32 on a CPU
for command in "quantize", "eval":
    SURFACE["commands"][command]["flags"]["--gptq"]["default"] = None
SURFACE["names"]["mxquant.comm"]["register_ddp_hook"]["parameters"][2][2] = "None"


def require_extras(request, name):
    if name in NEED_TRANSFORMERS:
        request.getfixturevalue("hf")


def assert_takes_the_same_calls(now, then, where):
    """The old parameters keep their order, kinds and defaults. New ones are optional, and displace none."""
    old_names = [name for name, *_ in then]
    kept = [parameter for parameter in now if parameter[0] in old_names]
    assert [name for name, *_ in kept] == old_names, where
    for new, old in zip(kept, then, strict=True):
        assert new[: len(old)] == old, where  # A required parameter may gain a default.
        if "POSITIONAL" in old[1]:
            assert now.index(new) == then.index(old), f"{where}: {old[0]} has moved"
    for name, kind, *default in now:
        assert name in old_names or default or kind.startswith("VAR_"), f"{where}: {name} is new and required"


def assert_has_the_members(now, then, where):
    for name, signature in then.items():
        assert name in now, f"{where}.{name} is gone"
        assert (now[name] is None) == (signature is None), f"{where}.{name} changed between attribute and method"
        if signature is not None:
            assert_takes_the_same_calls(now[name], signature, f"{where}.{name}")


def assert_takes_the_same_values(now, then, where):
    assert now["nargs"] == then["nargs"], where
    assert then["required"] or not now["required"], where
    assert then["default"] is None or now["default"] == then["default"], where
    if now["choices"] is not None:
        assert then["choices"] is not None and set(then["choices"]) <= set(now["choices"]), where


@pytest.mark.parametrize("module_name", SURFACE["names"])
def test_names_and_signatures(request, module_name):
    require_extras(request, module_name)
    module = importlib.import_module(module_name)
    for name, then in SURFACE["names"][module_name].items():
        assert name in module.__all__
        now = describe_name(getattr(module, name))
        assert_takes_the_same_calls(now.get("parameters", []), then.get("parameters", []), name)
        assert_has_the_members(now.get("members", {}), then.get("members", {}), name)
        assert then.get("values", {}).items() <= now.get("values", {}).items()


def test_subpackages_and_the_version_are_attributes():
    assert {"comm", "hf", "interop", "wire"} <= set(dir(mxquant))
    assert isinstance(mxquant.__version__, str)


@pytest.mark.parametrize("name", SURFACE["results"])
def test_members_of_results(request, name):
    require_extras(request, name)
    assert_has_the_members(result_members(RELEASES / f"{name}.pt"), SURFACE["results"][name], name)


@pytest.mark.parametrize("name", SURFACE["ops"])
def test_op_schemas(name):
    for user in "MXTensor", "MXTrainingConfig", "wire":  # An op is registered when the code that calls it is imported.
        getattr(mxquant, user)
    now, then = getattr(torch.ops.mxquant, name).default._schema, torch._C.parse_schema(SURFACE["ops"][name])
    assert now.is_backward_compatible_with(then), f"{then} became {now}"


@pytest.mark.parametrize("command", SURFACE["commands"], ids=lambda command: command or "mxquant")
def test_commands(request, command):
    require_extras(request, command)
    now, then = describe_parser(parser_of(command)), SURFACE["commands"][command]
    count = len(then["positionals"])
    for new, old in zip(now["positionals"][:count], then["positionals"], strict=True):
        assert new["name"] == old["name"]
        assert_takes_the_same_values(new, old, old["name"])
    for flag, old in then["flags"].items():
        assert flag in now["flags"]
        assert_takes_the_same_values(now["flags"][flag], old, flag)
    added = now["positionals"][count:] + [new for flag, new in now["flags"].items() if flag not in then["flags"]]
    assert not any(new["required"] for new in added)


@pytest.mark.parametrize(
    "function, allowed",
    [
        (lambda a, b=1, c=2, *, j=0, k=3, **rest: None, True),
        (lambda a=0, b=1, *, k=3: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=2, *, k=3: None, False),
        (lambda a, b, *, k=3: None, False),
        (lambda a, c=2, b=1, *, k=3: None, False),
        (lambda a, *, b=1, k=3: None, False),
        (lambda a, b=1, *, k=3, j: None, False),
    ],
)
def test_the_signature_check_tells_growth_from_change(function, allowed):
    now, then = parameters(function), parameters(lambda a, b=1, *, k=3: None)
    if allowed:
        assert_takes_the_same_calls(now, then, "f")
    else:
        with pytest.raises(AssertionError):
            assert_takes_the_same_calls(now, then, "f")
