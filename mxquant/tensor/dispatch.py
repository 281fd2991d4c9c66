"""The tables in which an MXTensor finds its handlers."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mxquant._torch_private import no_subclass_functions

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

ATEN_HANDLERS: dict[Any, Callable[..., Any]] = {}  # for __torch_dispatch__
FUNCTION_HANDLERS: dict[Any, Callable[..., Any]] = {}  # for MXTensor's __torch_function__
RAW_MEMORY_HANDLERS: dict[Any, Callable[..., Any]] = {}  # for DecodedView's too: tolist, numpy and the like
ANY_OTHER_OP = object()  # the key of the dense fallback in ATEN_HANDLERS

_refusals: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("packed_only", default=None)


def implements(*ops: Any, table: dict[Any, Callable[..., Any]] = ATEN_HANDLERS) -> Callable[[_Handler], _Handler]:
    """Register `handler(func, *args, **kwargs)` below autograd. A private or optional op is given as a string.

    A handler returns NotImplemented for arguments that it has no packed form for, and the dense fallback then runs.
    """

    def register(handler: _Handler) -> _Handler:
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register


# Registers a handler above autograd, for eager calls only. The handler may call `func`.
overrides = functools.partial(implements, table=FUNCTION_HANDLERS)


def dispatch(func: Any, args: Any, kwargs: dict[str, Any], use_handlers: bool) -> Any:
    """Run an aten op by its handler, by its decomposition, or else on the dense values."""
    with no_subclass_functions():
        handler = use_handlers and (ATEN_HANDLERS.get(func) or ATEN_HANDLERS.get(func.name()))
        # Composite ops such as matmul and reshape arrive whole under inference_mode, which skips autograd.
        result = handler(func, *args, **kwargs) if handler else func.decompose(*args, **kwargs)
        return ATEN_HANDLERS[ANY_OTHER_OP](func, *args, **kwargs) if result is NotImplemented else result


@contextlib.contextmanager
def packed_only() -> Iterator[list[str]]:
    """In this block and thread, an op that has no packed form raises NotImplementedError instead of decoding.

    Yields:
        A list that collects those ops, for a caller whose callee swallows the error.
    """
    refusals: list[str] = []
    token = _refusals.set(refusals)
    try:
        yield refusals
    finally:
        _refusals.reset(token)


def check_may_decode(func: Any, detail: str) -> None:
    """Raise under `packed_only`."""
    if (refusals := _refusals.get()) is not None:
        refusals.append(f"{func} {detail}")
        raise unsupported(func, detail)


def unsupported(func: Any, detail: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"MXTensor does not support {func}{detail and ' ' + detail}; call dequantize() for a dense tensor first"
    )
