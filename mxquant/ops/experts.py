"""`torch.ops.mxquant.grouped`: products with a stack of matrices, as in a mixture of experts.

It is an op of its own because which matrices it reads depends on the data, and a compiled graph cannot branch on that.
"""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant import backends
from mxquant.backends.cpu import CpuKernels
from mxquant.backends.gpu import GpuKernels
from mxquant.formats import SHARED_SCALES, Format, Packed, check_dense, parse_format
from mxquant.ops.casts import dequantize
from mxquant.ops.products import linear, matmul, rounded_operands
from mxquant.ops.registry import PACKED, define

# From this many rows for each expert on average, a GPU dequantizes the stack once for torch's matmul. The experts'
# kernel would decode each weight again for every 64 rows.
_MANY_ROWS = 384


def grouped(x: Tensor, weight: Packed, ends: Tensor | None, along_blocks: bool, activations: Format | None) -> Tensor:
    """Multiply group i of x by matrix i of a 3-D weight: by `ops.linear` along blocks, or else by `ops.matmul`.

    With `ends`, x is 2-D and group i is its rows `ends[i - 1]:ends[i]`; rows after the last group give zeros.
    Without, x is 3-D and group i is `x[i]`. A matrix is not read if its group is empty or, on the CPU, an all-zero
    `x[i]`, which is how Llama 4 leaves an expert out. A GPU's kernel clamps offsets that are out of order or range,
    since raising would mean waiting for them.
    """
    return torch.ops.mxquant.grouped.default(x, *weight.fields, ends, along_blocks, activations and activations.spec)


def _output(x: Tensor, weight: Packed, ends: Tensor | None, along_blocks: bool, activations: str | None) -> Tensor:
    check_dense("the input", x)
    if weight.qdata.dim() != 3:
        raise ValueError(f"the weight must have 3 dimensions, not shape {weight.shape}")
    groups, rows, length = weight.shape
    inputs, outputs = (length, rows) if along_blocks else (rows, length)
    if x.dim() != (3 if ends is None else 2) or x.shape[-1] != inputs or (ends is None and x.shape[0] != groups):
        raise ValueError(f"the input has shape {tuple(x.shape)}, but the weight is {groups} x {inputs} x {outputs}")
    if ends is not None and (ends.shape != (groups,) or ends.dtype not in (torch.int32, torch.int64)):
        raise ValueError(f"offsets must be {groups} integers, not {ends.dtype} of shape {tuple(ends.shape)}")
    if x.device != weight.qdata.device:
        raise ValueError(f"the input is on {x.device}, but the weight is on {weight.qdata.device}")
    return x.new_empty((*x.shape[:-1], outputs))


def _row_ranges(x: Tensor, ends: Tensor | None) -> list[tuple[int, int]]:
    """The rows that each matrix multiplies, with a 3-D x seen as one run of rows. Some ranges are empty."""
    if ends is None:
        wanted, rows = x.flatten(1).any(1).tolist() if x.is_cpu else [True] * len(x), x.shape[1]
        return [(i * rows, (i + used) * rows) for i, used in enumerate(wanted)]
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > len(x):
        raise ValueError(f"offsets must rise from 0 to at most the input's {len(x)} rows, not {bounds[1:]}")
    return list(itertools.pairwise(bounds))


def _torch_multiplies_groups(x: Tensor, weight: Packed, ends: Tensor | None) -> bool:
    """Whether torch has one kernel for these groups. On other GPUs, `grouped_mm` waits for the offsets and loops."""
    groups, rows, length = weight.shape
    if ends is None:
        return True
    has_kernel = x.is_cpu or torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    return has_kernel and x.dtype == torch.bfloat16 and groups < 1024 and rows % 8 == length % 8 == 0


def _tile_size(x: Tensor) -> int:
    """The most weights of a stack to dequantize at once.

    Joining the results of several tiles adds half of the products' time, so a tile may take 1/32 of the GPU's memory.
    """
    memory = torch.cuda.get_device_properties(x.device).total_memory if x.is_cuda else 1 << 32
    return memory // 32 // x.element_size()


def _over_dense_tiles(x: Tensor, weight: Packed, ends: Tensor | None, along_blocks: bool) -> Tensor:
    """The product by torch. A tile has the same rows of every matrix, so it does not depend on where the groups lie."""
    groups, rows, length = weight.shape
    x, capturing = x.clone() if x.data_ptr() % 16 else x.contiguous(), GpuKernels.is_capturing(x)
    if ends is not None:
        ends = ends.clamp(0, len(x)).cummax(0).values.int()
        used = ends[-1] if capturing else int(ends[-1])  # This wait costs less than masking the whole result.

    def product(run: slice) -> Tensor:
        tile = dequantize(weight.rows((slice(None), run)), x.dtype)
        operands = (x, tile.mT) if along_blocks else (x[..., run], tile)
        with torch.autocast(x.device.type, enabled=False):
            return torch.bmm(*operands) if ends is None else F.grouped_mm(*operands, offs=ends)

    most = _tile_size(x) // (groups * length)
    step = rows if rows <= most else max(128, most // 128 * 128)
    parts = (product(slice(start, start + step)) for start in range(0, rows, step))
    out = torch.cat([*parts], -1) if along_blocks and step < rows else functools.reduce(Tensor.add_, parts)
    if ends is None:
        return out
    # `grouped_mm` does not write the rows after the last group.
    if capturing:
        return out.masked_fill_((torch.arange(len(x), device=x.device) >= used).unsqueeze(1), 0)
    out[used:] = 0
    return out


def _all_at_once(
    x: Tensor, weight: Packed, ends: Tensor | None, along_blocks: bool, activations: Format | None, out: Tensor
) -> Tensor | None:
    """The product on a GPU, or None if the experts have to run one by one. It may use `out` for its result."""
    backend, rows, groups = backends.select(x), x.shape[:-1].numel(), len(weight.qdata)
    if not isinstance(backend, GpuKernels) or not (x.numel() and out.numel() and groups):
        return None
    if along_blocks and activations is not None:
        if activations.scale_type in SHARED_SCALES and activations.fixed_scale is None:
            return None  # Each group's rows have a tensor scale of their own.
        x, weight = rounded_operands(x, weight, activations)
    by_torch, capturing = _torch_multiplies_groups(x, weight, ends), GpuKernels.is_capturing(x)
    by_kernel = along_blocks and (rows < _MANY_ROWS * groups or (capturing and not by_torch))
    if by_kernel and backend.stack_linear(x, weight, ends, result := out.zero_().to(x.dtype)):
        return result.to(out.dtype)
    # With fewer rows than experts, a loop costs less than expanding the many experts that have none.
    if by_torch and (rows >= groups or capturing):
        return _over_dense_tiles(x, weight, ends, along_blocks).to(out.dtype)
    return None


def _run(x: Tensor, weight: Packed, ends: Tensor | None, along_blocks: bool, activations: str | None) -> Tensor:
    out = _output(x, weight, ends, along_blocks, activations)
    backend, rounding = backends.select(x), None if activations is None else parse_format(activations)

    def product(rows: Tensor, index: int) -> Tensor:
        matrix = weight.rows(index)
        return linear(rows, matrix, None, rounding) if along_blocks else matmul(rows, matrix)

    on_device = ends is None or ends.device == x.device
    if on_device and (result := _all_at_once(x, weight, ends, along_blocks, rounding, out)) is not None:
        return result
    out.zero_()
    if ends is not None and on_device and GpuKernels.is_capturing(x):
        # A CUDA graph cannot wait for the offsets, so every matrix multiplies all rows and keeps its own.
        groups = torch.searchsorted(ends.contiguous(), torch.arange(len(x), device=x.device), right=True).unsqueeze(1)
        for i in range(len(ends)):
            out = product(x.where(groups == i, 0), i).where(groups == i, out)
        return out
    ranges = _row_ranges(x, ends)
    if along_blocks and isinstance(backend, CpuKernels) and backend.grouped_linear(x, weight, rounding, ranges, out):
        return out
    inputs, outputs = x.flatten(0, -2), out.flatten(0, -2)
    for i, (start, end) in enumerate(ranges):
        if start < end:
            outputs[start:end] = product(inputs[start:end], i)
    return out


define(
    f"grouped(Tensor x, {PACKED}, Tensor? ends, bool along_blocks, str? activations) -> Tensor",
    lambda x, *args: _run(x, Packed.checked(*args[:5]), *args[5:]),
    lambda x, *args: _output(x, Packed.checked(*args[:5]), *args[5:]),
)
