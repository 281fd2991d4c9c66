"""Checks of the arguments from which users build an MXTensor."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxquant._messages import type_name
from mxquant._torchao import AOBaseConfig, TorchAOBaseTensor
from mxquant.formats import Format, Packed, block_format, check_format_name, named_scale_type

SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}


def checked_axis(axis: int, rank: int) -> int:
    if rank == 0:
        raise ValueError("a 0-dimensional tensor has no axis to make blocks along; use reshape(1)")
    if not isinstance(axis, int) or isinstance(axis, bool):
        raise TypeError(f"axis must be an int, not {type(axis).__name__}")
    if not -rank <= axis < rank:
        raise ValueError(f"axis={axis} is out of range for {rank} dimensions")
    return axis % rank


def _for_each_row(tensor_scale: Tensor, qdata: Tensor) -> Tensor:
    rows = (*qdata.shape[:-1], 1)
    if tensor_scale.dim() != len(rows) or any(
        n not in (1, size) for n, size in zip(tensor_scale.shape, rows, strict=True)
    ):
        raise ValueError(
            f"tensor_scale must be one float32 value, or have {len(rows)} dimensions that expand to {rows}, one value "
            f"for each row of qdata; not shape {tuple(tensor_scale.shape)}"
        )
    return tensor_scale.expand(rows).clone(memory_format=torch.contiguous_format)


def packed_from_parts(
    qdata: Tensor,
    scale: Tensor | None,
    elem_dtype: str | torch.dtype,
    block_size: int | None,
    shape: Sequence[int] | None,
    axis: int,
    tensor_scale: Tensor | float | None,
) -> Packed:
    """Work out the format and the length from the constructor's arguments. `Packed.check` does the rest."""
    for name, part in ("qdata", qdata), ("scale", scale):
        if not isinstance(part, Tensor) or isinstance(part, TorchAOBaseTensor) or part.layout != torch.strided:
            raise TypeError(f"{name} must be a dense torch.Tensor, not {type(part).__name__}")
    assert scale is not None
    e4m3 = scale.dtype == torch.float8_e4m3fn or (scale.dtype == torch.uint8 and tensor_scale is not None)
    format = block_format(elem_dtype, block_size, round_scales_to_power_of_2=not e4m3)
    format = dataclasses.replace(format, q5_0=False)  # The caller's codes and tensor scale may be any that e2m3 allows.
    if format.scale_type == "e4m3" and not e4m3:  # The format's name asks for them.
        if scale.dtype != torch.uint8:
            raise TypeError(f"scale has dtype {scale.dtype}, but {elem_dtype!r} has torch.float8_e4m3fn scales")
        e4m3 = True
    if qdata.dtype not in (torch.uint8, format.element.torch_dtype):
        raise TypeError(f"qdata has dtype {qdata.dtype}; pass the bytes of {format.elem_dtype} codes as torch.uint8")
    if scale.dtype == torch.float32 and format.elem_dtype.startswith("fp8") and not named_scale_type(elem_dtype):
        format = Format(format.elem_dtype, format.block_size, "row", "nearest")
    elif scale.dtype not in (torch.uint8, *SCALE_DTYPES.values()):
        raise TypeError(f"scale has dtype {scale.dtype}; use torch.float8_e8m0fnu, torch.float8_e4m3fn or torch.uint8")

    if tensor_scale is None and e4m3:
        tensor_scale = 1.0
    if isinstance(tensor_scale, int | float):
        tensor_scale = torch.tensor(tensor_scale, dtype=torch.float32, device=qdata.device)
    elif isinstance(tensor_scale, Tensor):
        tensor_scale = tensor_scale.detach()
        if tensor_scale.numel() == 1:
            tensor_scale = tensor_scale.squeeze()
        elif e4m3:
            format, tensor_scale = dataclasses.replace(format, rowwise=True), _for_each_row(tensor_scale, qdata)
    elif tensor_scale is not None:
        raise TypeError(f"tensor_scale must be a number or a torch.Tensor, not {type(tensor_scale).__name__}")

    axis = checked_axis(axis, qdata.dim())
    if shape is None:
        length = -(-qdata.shape[-1] // format.block_bytes) * format.block_size
    else:
        leading = list(torch.Size(shape))
        length = leading.pop(axis) if len(leading) == qdata.dim() else -1
        if length < 0 or tuple(leading) != qdata.shape[:-1]:
            raise ValueError(
                f"shape={tuple(shape)} with axis={axis} does not match qdata of shape {tuple(qdata.shape)}, "
                "which holds the blocked dimension last"
            )
    qdata, scale = qdata.detach().view(torch.uint8), scale.detach().view(format.scale_storage)
    return Packed(qdata, scale, tensor_scale, format, length)


def requested_cast(
    what: Any,
    block_size: int | None = None,
    scale_rounding: str | None = None,
    stochastic_casting: bool = False,
    round_scales_to_power_of_2: bool = True,
    argument: str = "elem_dtype",
) -> tuple[Format, bool, Format | None]:
    """For a format's name, an element type or a config: the format, whether it is cast at random, and activations'."""
    if isinstance(what, AOBaseConfig | type):  # Configs are defined above this package, so they go by their members.
        if isinstance(what, type) or not hasattr(what, "weight_format"):
            raise TypeError(f"{argument} must be a name, an MXConfig or a Float8Config, not {type_name(what)}")
        if block_size is not None or scale_rounding is not None or stochastic_casting or not round_scales_to_power_of_2:
            raise ValueError("a config sets the block size and the rounding itself; put those options in the config")
        return what.weight_format, getattr(what, "stochastic_casting", False), what.activation_format
    check_format_name(what, argument)  # so that an error names the caller's argument
    format = block_format(
        what,
        block_size,
        scale_rounding,
        stochastic_casting=stochastic_casting,
        round_scales_to_power_of_2=round_scales_to_power_of_2,
    )
    return format, stochastic_casting, None
