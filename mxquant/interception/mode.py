"""A torch function mode that sees each matrix product of a model.

Module hooks would not do: a mixture of experts keeps all its matrices in one parameter and routes tokens inside its
`forward`. `operands` knows which tensors come from a weight, and `equations` which dimensions a call sums over.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mxquant.interception.equations import SIGNATURES
from mxquant.interception.operands import Operands
from mxquant.quantize import Target

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class ProductMode(TorchFunctionMode):
    """Offers products and attention to a subclass, and follows the targets' weights through all other calls."""

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__()
        self.targets, self.operands = targets, Operands(targets)

    def product(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
        """The result of a function in `SIGNATURES`, or None to run it as it is. The factors are given by position."""
        raise NotImplementedError

    def attention(self, func: Any, args: Args, kwargs: Kwargs) -> Tensor:
        """The result of `scaled_dot_product_attention`. The query, key and value are given by position."""
        raise NotImplementedError

    def other(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """The result of any other call."""
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}  # An aten op is `mm.default`.
        if name == "multi_head_attention_forward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # torch disables a mode inside the calls that it forwards, which would hide their products.
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if name == "einsum" and isinstance(args[-1], list | tuple):
            func, args, kwargs = torch.einsum, (args[0], *args[-1]), {}
        if name == "scaled_dot_product_attention":
            return self.attention(func, *_by_position(("query", "key", "value"), args, kwargs))
        positional, rest = _by_position(SIGNATURES[name][0] if name in SIGNATURES else ("input",), args, kwargs)
        if name in SIGNATURES:
            out = rest.pop("out", None)
            if (result := self.product(name, func, positional, rest)) is not None:
                return result if out is None else out.resize_(result.shape).copy_(result)
        result = self.other(name, func, args, kwargs)
        if positional:
            self.operands.follow(name, func, positional, rest, result)
        return result


def _by_position(names: Sequence[str], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The same arguments, with as many of the leading parameters `names` as possible given by position."""
    rest = dict(kwargs)
    return (*args, *[rest.pop(name) for name in itertools.takewhile(rest.__contains__, names[len(args) :])]), rest
