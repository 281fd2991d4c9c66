"""MXTensor: packed values that stand in for a dense tensor. The other modules of this package hold its ops."""

import copy
import typing
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

import mxquant
from mxquant import _pickling, _torch_private, ops
from mxquant._torch_private import make_wrapper_subclass, no_subclass_functions
from mxquant._torchao import TorchAOBaseTensor
from mxquant.formats import DENSE_DTYPES, Format, Packed, check_choice, check_dense, parse_format
from mxquant.ops.registry import check_operand
from mxquant.tensor.arguments import SCALE_DTYPES, checked_axis, packed_from_parts, requested_cast
from mxquant.tensor.decoded import DecodedView
from mxquant.tensor.dispatch import FUNCTION_HANDLERS, dispatch
from mxquant.tensor.printing import tensor_repr

if typing.TYPE_CHECKING:
    from mxquant.config import WeightConfig


class MXTensor(TorchAOBaseTensor):
    """A quantized tensor, with the shape and dtype of the dense one that it stands for.

    Make one with `MXTensor.from_hp`, or from packed parts:

    Args:
        qdata: uint8 `[..., bytes]`. The blocked dimension comes last, whatever `axis` is.
        scale: `[..., blocks]` of `float8_e8m0fnu`, or of `float8_e4m3fn` for NVFP4; or either's bytes as uint8.
            Float8 elements may instead have a float32 `[..., 1]`, one scale for each row.
        elem_dtype: a format's name, an element type's name, or the matching torch dtype.
        block_size: by default 32, or 16 with e4m3 scales.
        dtype: the dense dtype.
        shape: the dense shape, needed only if the last block is ragged.
        axis: the dense dimension that blocks run along.
        tensor_scale: the float32 factor above e4m3 scales; by default 1. Rows may differ in it, as experts do: then it
            expands to `[..., 1]`, like `qdata` with one value for each row.
        requires_grad: only for `MXTensor(t, requires_grad=False)`, which is `nn.Parameter(t, False)` for an MXTensor.

    Raises:
        TypeError: a part is not a dense tensor of one of those dtypes.
        ValueError: the parts' shapes or devices do not fit the format, `shape` or each other.
    """

    __module__ = "mxquant.tensor"  # its public path, which messages and stored programs name

    qdata: Tensor
    tensor_scale: Tensor | None
    format: Format
    axis: int  # never negative
    activations: Format | None  # what the other operand of a product is rounded to
    _scale: Tensor  # as ops take it
    _length: int
    _layer: Any = None  # the ops.Layer of its last layer call
    _matrix: Any = None  # a convolution's weight as a 2-D MXTensor over the same memory, from its last call
    _borrows_scale = False  # set on a view if values outside it depend on its row or tensor scale
    _takes_scale = False  # lets a distributed checkpoint overwrite such a scale, since all its pieces have the same
    _is_view_in_graph = False  # set on a view that is made while torch.compile functionalizes a graph

    def __new__(
        cls,
        qdata: Tensor,
        scale: Tensor | None = None,
        elem_dtype: str | torch.dtype = "fp4_e2m1",
        block_size: int | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        shape: Sequence[int] | None = None,
        axis: int = -1,
        tensor_scale: Tensor | float | None = None,
        requires_grad: bool | None = None,
    ) -> "MXTensor":
        if requires_grad is not None:  # accelerate rebuilds each parameter that it moves by type(p)(value, ...).
            if not isinstance(qdata, MXTensor) or scale is not None:
                raise TypeError(
                    f"a packed parameter can be rebuilt from one MXTensor, not from a {type(qdata).__name__}; "
                    "load dense weights before quantizing the model"
                )
            return typing.cast(MXTensor, torch.nn.Parameter(qdata, requires_grad))
        return wrap(packed_from_parts(qdata, scale, elem_dtype, block_size, shape, axis, tensor_scale), dtype, axis)

    @staticmethod
    def from_hp(
        x: Tensor,
        elem_dtype: "str | torch.dtype | WeightConfig" = "fp4_e2m1",
        block_size: int | None = None,
        *,
        axis: int = -1,
        scale_rounding: str | None = None,
        stochastic_casting: bool = False,
        generator: torch.Generator | None = None,
        round_scales_to_power_of_2: bool = True,
    ) -> "MXTensor":
        """Quantize a float32, bfloat16 or float16 tensor in blocks along `axis`. No gradient flows back to it.

        Args:
            x: a dense tensor of any shape and strides, with at least one dimension.
            elem_dtype: a format's name ("mxfp4", "mxfp6", "mxfp8", "mxint8" or "nvfp4"); an element type's name, or
                the matching torch dtype; or an `MXConfig` or `Float8Config`, to quantize as `quantize_` does a weight.
                With a config, the only other options are `axis` and `generator`.
            block_size: 16, 32, 64, 128 or 256; by default 32, or 16 when scales are not powers of two.
            axis: the dimension that blocks run along. Products that sum over it are the fast ones.
            scale_rounding: "floor", "even", "ceil", "rceil", "nearest" or "stochastic"; by default "floor", as in
                the OCP standard, or "rceil" with stochastic casting. "search" tries several scales for each block and
                keeps the one of least squared error; it is the only choice that also applies to NVFP4.
            stochastic_casting: round each value up or down at random, without bias.
            generator: the source of randomness; by default torch's global one.
            round_scales_to_power_of_2: False gives e4m3 block scales under a float32 tensor scale, which is NVFP4.

        Returns:
            An MXTensor with the shape, dtype and device of `x`.

        Raises:
            TypeError: `x` is not a dense tensor of one of those dtypes.
            ValueError: an option is not supported or contradicts `elem_dtype`, or `axis` is out of range.
        """
        options = block_size, scale_rounding, stochastic_casting, round_scales_to_power_of_2
        format, stochastic, activations = requested_cast(elem_dtype, *options)
        return cast(x, format, axis, stochastic, generator, activations)

    def dequantize(self, output_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        """Decode the values.

        Args:
            output_dtype: float32, bfloat16 or float16; by default that of `out`, or else of this tensor.
            out: a dense tensor of the same shape and device to write into, with any strides. Reusing one saves the
                page faults of a large new result, which can take longer than the decoding.

        Returns:
            `out`, or a new contiguous tensor.

        Raises:
            TypeError: `out` is not a dense tensor of one of those dtypes.
            ValueError: `output_dtype` is not supported, or `out` has another dtype, shape or device.
        """
        if out is not None:
            check_dense("out", out)
            if isinstance(out, MXTensor | DecodedView):
                raise TypeError("out must be a dense tensor, not an MXTensor")
            check_operand("out", out, output_dtype or out.dtype, tuple(self.shape), self)
            return out.copy_(self.dequantize(out.dtype) if torch.compiler.is_compiling() else self.detach())
        dtype = self.dtype if output_dtype is None else output_dtype
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot read the attributes of a tensor made inside the graph.
            return torch.dequantize(self.detach().to(dtype))
        check_choice("output_dtype", dtype, DENSE_DTYPES)
        return ops.dequantize(self.packed, dtype, self.axis)

    @property
    def packed(self) -> Packed:
        """The parts, format and row length, as ops take them. Nothing is copied."""
        return Packed(self.qdata, self._scale, self.tensor_scale, self.format, self._length)

    @property
    def scale(self) -> Tensor:
        """The scales: `[..., blocks]` of `float8_e8m0fnu` or `float8_e4m3fn`, or float32 `[..., 1]` for rows."""
        return self._scale.view(SCALE_DTYPES.get(self.format.scale_type, torch.float32))

    @property
    def elem_dtype(self) -> str:
        """The element type's name, such as "fp4_e2m1"."""
        return self.format.elem_dtype

    @property
    def block_size(self) -> int:
        """The number of values in a block."""
        return self.format.block_size

    @property
    def nbytes(self) -> int:
        """The size of the packed parts."""
        return sum(part.nbytes for part in self._parts())

    def share_memory_(self) -> "MXTensor":
        """Move the packed parts to shared memory, and return this tensor."""
        for part in self._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether every packed part is in shared memory."""
        return all(part.is_shared() for part in self._parts())

    def _parts(self) -> list[Tensor]:
        return [part for part in (self.qdata, self._scale, self.tensor_scale) if part is not None]

    def _set_activations(self, activations: Format | None) -> None:
        self.activations, self._layer, self._matrix = activations, None, None

    def _apply_fn_to_data(
        self, fn: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None, stride: Sequence[int] | None = None
    ) -> "MXTensor":
        tensor_scale = None if self.tensor_scale is None else fn(self.tensor_scale)
        packed = Packed(fn(self.qdata), fn(self._scale), tensor_scale, self.format, self._length)
        return assemble(packed, dtype or self.dtype, self.axis, self.activations, self.shape, stride)

    def __repr__(self) -> str:
        fields = [f"format={self.format.spec}"]
        if self.axis != self.dim() - 1:
            fields.append(f"axis={self.axis}")
        if self.activations is not None:
            fields.append(f"activations={self.activations.elem_dtype}")
            if self.activations.fixed_scale is not None:
                fields.append(f"input_scale={self.activations.fixed_scale:g}")
        return tensor_repr(self, self, None, fields)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The parts are detached so that two unpickled tensors share only a storage, as dense ones do, and no object.
        parts = [None if part is None else part.detach() for part in self.packed[:3]]
        fields = *parts, self.format.spec, self._length, self.dtype, self.axis
        flags = self.activations and self.activations.spec, self.requires_grad, isinstance(self, torch.nn.Parameter)
        view = (self.stride(), self._borrows_scale) if self._borrows_scale or not self.is_contiguous() else ()
        return _pickling.rebuild_tensor, (*fields, *flags, *view)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, torch.nn.Parameter):  # A dense Parameter's copy shares its storage with nothing.
            return torch.nn.Parameter(self.detach().clone(), self.requires_grad)
        rebuild, fields = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(fields, memo))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if self._is_view_in_graph:  # The graph returns this view. If it also wrote the base, it would return a copy.
            _torch_private.run_eagerly_if_written(self.qdata, torch.ops.aten.alias.default)
        names = ["qdata", "_scale"] if self.tensor_scale is None else ["qdata", "_scale", "tensor_scale"]
        context = self.format.spec, self.dtype, self.axis, self.activations and self.activations.spec
        return names, (*context, True) if self._borrows_scale else context

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], size: Sequence[int], stride: Sequence[int]
    ) -> "MXTensor":
        spec, dtype, axis, activations, *borrows_scale = context
        packed = Packed(parts["qdata"], parts["_scale"], parts.get("tensor_scale"), parse_format(spec), size[axis])
        tensor = assemble(packed, dtype, axis, activations and parse_format(activations), size, stride)
        tensor._borrows_scale = bool(borrows_scale)
        _torch_private.mark_fake_aliases(tensor, tensor.qdata)
        return tensor

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's disk cache keys on. It holds traces of the handlers, so the release is part of that."""
        tensors: list[Tensor] = [self, *self._parts()]
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in tensors]
        return repr((mxquant.__version__, self.__tensor_flatten__(), layouts, self.requires_grad, self.is_inference()))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_functions():
            if not torch.compiler.is_compiling() and (handler := FUNCTION_HANDLERS.get(func)):
                return handler(func, *args, **kwargs) if kwargs else handler(func, *args)
            return func(*args, **kwargs) if kwargs else func(*args)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {}, use_handlers=DecodedView not in types)


_torch_private.keep_eager_calls_eager(MXTensor.__torch_function__, MXTensor.__torch_dispatch__)


def assemble(
    packed: Packed,
    dtype: torch.dtype,
    axis: int,
    activations: Format | None,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> MXTensor:
    """`wrap` without the checks, for an `axis` >= 0. `stride` is the dense tensor's; by default contiguous."""
    if size is None:
        leading = packed.qdata.shape[:-1]
        size = (*leading[:axis], packed.length, *leading[axis:])
    tensor: Any = make_wrapper_subclass(MXTensor, size, stride, dtype=dtype, device=packed.qdata.device)
    tensor.qdata, tensor._scale, tensor.tensor_scale, tensor.format, tensor._length = packed
    tensor.axis, tensor.activations = axis, activations
    return tensor


def wrap(packed: Packed, dtype: torch.dtype, axis: int = -1, activations: Format | None = None) -> MXTensor:
    """The tensor of `dtype` whose dimension `axis` is the last of `packed`. Nothing is copied."""
    packed.check()
    check_choice("dtype", dtype, DENSE_DTYPES)
    return assemble(packed, dtype, checked_axis(axis, packed.qdata.dim()), activations)


@torch.compiler.allow_in_graph
def from_fields(
    qdata: Tensor,
    scale: Tensor,
    tensor_scale: Tensor | None,
    format: str,
    length: int,
    dtype: torch.dtype,
    axis: int,
    activations: str | None,
) -> MXTensor:
    """`wrap` for the plain values that a pickle or a compiled graph can hold."""
    packed = Packed(qdata, scale, tensor_scale, parse_format(format), length)
    return wrap(packed, dtype, axis, None if activations is None else parse_format(activations))


def cast(
    x: Tensor,
    format: Format,
    axis: int = -1,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    activations: Format | None = None,
) -> MXTensor:
    """`MXTensor.from_hp` for any format."""
    x, axis = checked_input(x, axis)
    packed = ops.cast(x.movedim(axis, -1), format, stochastic, generator)
    return from_fields(*packed.fields, x.dtype, axis, activations and activations.spec)


def checked_input(x: Tensor, axis: int) -> tuple[Tensor, int]:
    """The dense values to quantize, and `axis` as a dimension of theirs that is not negative."""
    check_dense("x", x)
    if isinstance(x, MXTensor):
        raise TypeError("x is already an MXTensor; to quantize it again, pass x.dequantize()")
    return to_dense(x), checked_axis(axis, x.dim())


def to_dense(x: Tensor) -> Tensor:
    """The values of `x` if it is packed, and otherwise `x` itself."""
    return x.dequantize() if isinstance(x, MXTensor | DecodedView) else x


def tie_key(t: Tensor) -> Hashable:
    """A key that is equal for tied tensors: the same values in the same memory.

    Comparing objects would miss ties after `state_dict()` or `load_state_dict(assign=True)`, which make new ones.
    """
    if isinstance(t, MXTensor):
        return *map(tie_key, t._parts()), t.format, t.shape, t.axis, t.dtype, t.activations
    if type(t) not in (Tensor, torch.nn.Parameter) or t.layout != torch.strided or not (t.numel() and t.data_ptr()):
        return id(t)
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_conj()
