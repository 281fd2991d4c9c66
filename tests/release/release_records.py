"""Records of saved objects and of the public surface. The make_*.py scripts store them, and the tests compare them.

Only public names are used here, so that private modules are free to move.
"""

import argparse
import dataclasses
import enum
import hashlib
import inspect
from unittest import mock

import torch
from torch import nn

from mxquant import MXTensor, cli

# Exact in every float dtype, and not drawn from a generator, whose stream may change with torch.
X = ((torch.arange(3 * 64) * 37 % 101 - 50) / 32).view(3, 64)

# Prefixes of private members, and of the hooks that FSDP2 and torchao define and call.
_NOT_FOR_USERS = ("_", "fsdp_", "tensor_data_names")


def digest(*tensors):
    """A short hash of dense tensors' bytes."""
    data = b"".join(t.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes() for t in tensors)
    return hashlib.sha256(data).hexdigest()[:16]


def describe_tensor(t):
    if isinstance(t, MXTensor):
        # The records hold the release's repr, which had these fields and no values.
        layout = f"{t.format.spec}, shape={tuple(t.shape)}, dtype={t.dtype}"
        layout += f", axis={t.axis}" if t.axis != t.dim() - 1 else ""
        layout += f", activations={t.activations.elem_dtype}" if t.activations is not None else ""
        layout += "" if t.is_cpu else f", device='{t.device}'"
        parts = (part for part in (t.qdata, t.scale, t.tensor_scale) if part is not None)
        return f"MXTensor({layout}) {digest(*parts)}"
    return f"{t.dtype} {tuple(t.shape)} {digest(t)}"


def describe_state(state):
    return {name: describe_tensor(tensor) for name, tensor in state.items()}


def describe_model(model):
    """Each tensor's format and bytes, which parameters train, and which are tied to an earlier one."""
    parameters = dict(model.named_parameters())
    return {
        "state": describe_state(model.state_dict()),
        "trainable": [name for name, parameter in parameters.items() if parameter.requires_grad],
        "tied": [name for name, _ in model.named_parameters(remove_duplicate=False) if name not in parameters],
    }


def fields(value):
    """A dataclass's fields, as JSON holds them."""
    if dataclasses.is_dataclass(value):
        return {field.name: fields(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [fields(item) for item in value]
    return str(value) if isinstance(value, torch.dtype) else value


def encoded(codec):
    torch.manual_seed(0)
    data = codec.encode(X)
    # A stochastic codec's bytes depend on torch's generator.
    return list(data.shape) if getattr(codec, "stochastic_casting", False) else digest(data, codec.decode(data))


def mlp():
    """A dense model that takes X. The second layer's rows end in a ragged block."""
    return nn.Sequential(nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 32), nn.ReLU(), nn.Linear(32, 8))


def ddp_step(model, rank):
    """One backward pass of a linear layer, whose local gradients are exact. Returns the averaged gradients."""
    model.zero_grad()
    model(X[rank : rank + 1]).sum().backward()
    return describe_state({name: parameter.grad for name, parameter in model.named_parameters()})


def parameters(function):
    """A signature without its annotations, as `[name, kind]` or `[name, kind, default]` for each parameter."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def describe_name(value):
    """A public function's parameters, an enum's values, or a class's constructor and members."""
    if not isinstance(value, type):
        return {"parameters": parameters(value)}
    if issubclass(value, enum.Enum):
        return {"values": {member.name: member.value for member in value}}
    constructor = value.__new__ if value is MXTensor else value.__init__
    return {"parameters": parameters(constructor)[1:], "members": members(value)}


def members(cls):
    """The parameters of each public method that mxquant gives a class, and None for each public attribute."""
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "mxquant"]
    names = sorted({name for base in ours for name in (*vars(base), *inspect.get_annotations(base))})
    values = {name: getattr(cls, name, None) for name in names if not name.startswith(_NOT_FOR_USERS)}
    return {name: parameters(value) if inspect.isroutine(value) else None for name, value in values.items()}


def result_members(pickle):
    """`members` for the class of a stored result. Users get such an object, and never import its class."""
    value = torch.load(pickle, weights_only=False)
    return members(type(value[0] if isinstance(value, list) else value))


class _ParserBuilt(BaseException):
    """Stops `cli.main` before it parses anything. It is no Exception, which `main` would catch and print."""


def parser_of(command=None):
    """The argparse parser of a command, or the top one."""

    def stop(parser, *args, **kwargs):
        raise _ParserBuilt(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            cli.main([command] if command else [])
    except _ParserBuilt as built:
        (top,) = built.args
        return subparsers(top)[command] if command else top
    raise AssertionError(f"mxquant {command} failed before it parsed its arguments")


def subparsers(parser):
    return next(action.choices for action in parser._actions if action.nargs == argparse.PARSER)


def describe_parser(parser):
    """The positional arguments in order, and each flag by its spelling."""

    def describe(action):
        return {
            "nargs": action.nargs,
            "required": action.required,
            "default": None if action.default == argparse.SUPPRESS else action.default,
            "choices": None if action.choices is None else list(action.choices),
        }

    return {
        "positionals": [{"name": a.dest, **describe(a)} for a in parser._actions if not a.option_strings],
        "flags": {flag: describe(action) for action in parser._actions for flag in action.option_strings},
    }
