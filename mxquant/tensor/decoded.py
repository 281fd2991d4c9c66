"""DecodedView: a view of an MXTensor that packed bytes cannot express, such as `t[0, 0]` or `t.view(-1)`."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mxquant import _pickling
from mxquant._torch_private import (
    keep_eager_calls_eager,
    make_wrapper_subclass,
    mark_fake_aliases,
    no_subclass_functions,
)
from mxquant.tensor.dispatch import RAW_MEMORY_HANDLERS, dispatch
from mxquant.tensor.printing import tensor_repr

if TYPE_CHECKING:
    from mxquant.tensor.mxtensor import MXTensor


class DecodedView(Tensor):
    """An alias of the MXTensor `source` that holds no values: each read decodes it, and each write goes back to it.

    Its strides and `offset` address a dense tensor that has the shape and strides of `source`.
    """

    source: "MXTensor"
    offset: int

    def __new__(cls, source: "MXTensor", size: Sequence[int], stride: Sequence[int], offset: int) -> "DecodedView":
        view = make_wrapper_subclass(cls, size, stride, dtype=source.dtype, device=source.device)
        view.source, view.offset = source, offset
        return view

    def __init__(self, *args: Any) -> None:
        pass

    def new_buffer(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """An empty dense tensor with the layout of `source`, and this view of it."""
        whole = self.source.qdata.new_empty_strided(self.source.shape, self.source.stride(), dtype=dtype)
        return whole, whole.as_strided(self.shape, self.stride(), self.offset)

    def dequantize(self, output_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        """As `MXTensor.dequantize`."""
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot read the attributes of a tensor made in the graph.
            values = torch.dequantize(self).to(output_dtype or self.dtype)
        else:
            whole, values = self.new_buffer(output_dtype or (self if out is None else out).dtype)
            self.source.dequantize(out=whole)
        return values.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(values)

    def share_memory_(self) -> "DecodedView":
        """As `MXTensor.share_memory_`."""
        self.source.share_memory_()
        return self

    def is_shared(self) -> bool:
        """As `MXTensor.is_shared`."""
        return self.source.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return tensor_repr(self, self.source, self.offset, [])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        layout = tuple(self.shape), self.stride(), self.offset
        flags = self.requires_grad, isinstance(self, torch.nn.Parameter)
        return _pickling.rebuild_view, (self.source.detach(), *layout, *flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rebuild, fields = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(fields, {} if isinstance(self, torch.nn.Parameter) else memo))

    def __tensor_flatten__(self) -> tuple[list[str], int]:
        return ["source"], int(self.offset)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], offset: int, size: Sequence[int], stride: Sequence[int]) -> Tensor:
        view = DecodedView(parts["source"], size, stride, offset)
        mark_fake_aliases(view, view.source.qdata)
        return view

    def _stable_hash_for_caching(self) -> str:
        return repr((self.source._stable_hash_for_caching(), self.shape, self.stride(), self.offset))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_functions():
            if handler := RAW_MEMORY_HANDLERS.get(func):
                return handler(func, *args, **kwargs or {})
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {}, use_handlers=func.is_view)


keep_eager_calls_eager(DecodedView.__torch_function__, DecodedView.__torch_dispatch__)
