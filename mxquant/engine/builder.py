"""Writing a program. Each method checks its operands' sizes, which the kernels trust, and appends one op.

kernels/cpu/ops.h says what each op computes from its record.
"""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxquant import _torch_private
from mxquant.backends import abi, cpu, native
from mxquant.engine.program import Buffer, Program, Unfusable
from mxquant.formats import DENSE_DTYPES, Format, Packed
from mxquant.tensor import MXTensor

ACTIVATIONS = ("identity", "silu", "gelu_tanh", "sigmoid", "tanh")  # mxq_activation


class Matrix(NamedTuple):
    """A weight of shape [outputs, inputs], or a stack of them, with its bias."""

    weight: Packed | Tensor
    bias: Tensor | None = None
    activations: Format | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def rows(self, begin: int, end: int) -> "Matrix":
        """The matrix for some of the outputs, such as one projection out of several that are stored joined."""
        rows = slice(begin, end)
        weight = self.weight.rows(rows) if isinstance(self.weight, Packed) else self.weight[rows]
        return Matrix(weight, None if self.bias is None else self.bias[rows], self.activations)


class Builder:
    """Raises Unfusable for operands that the kernels cannot take. An op that works in place returns nothing."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # what messages call a tensor, by its id
        self.rounds_activations = False
        self._held: list[torch.UntypedStorage] = []
        self._ops: list[abi.Op] = []
        self._widths: list[int] = []
        self._inputs: list[int] = []
        self._multiply_adds = self._stateful_ops = 0

    def input(self, width: int) -> Buffer:
        """A buffer that the caller fills before each run."""
        self._inputs.append(len(self._widths))
        return self._new_buffer(width)

    def emit(
        self,
        name: str,
        inputs: Sequence[Buffer | None],
        outputs: Sequence[Buffer | int],
        *,
        state: int | None = None,
        sizes: Sequence[int] = (),
        factors: Sequence[float] = (),
        values: Sequence[abi.Values] = (),
        matrices: Sequence[Matrix] = (),
    ) -> list[Buffer]:
        """Append the op `name` of kernels/cpu/program.h. Each output is a buffer to change, or a new one's width."""
        written = [output if isinstance(output, Buffer) else self._new_buffer(output) for output in outputs]
        operands = tuple(buffer or (0, 0) for buffer in inputs), tuple(written)
        records = (abi.Matrix * len(matrices))(*map(self._matrix_record, matrices))
        fields = *operands, tuple(sizes), tuple(factors), tuple(values), records, len(matrices), state or 0
        self._ops.append(abi.Op(name.encode(), *fields))
        if state is not None and (name != "attention" or inputs[1]):  # Without keys, attention only reads its cache.
            self._stateful_ops = len(self._ops)
        self._multiply_adds += sum(matrix.shape[-2] * matrix.shape[-1] for matrix in matrices)
        return written

    def finish(self, output: Buffer) -> tuple[Program, list[torch.UntypedStorage]]:
        """The program, and the result of its `hold`, which no other thread can have invalidated."""
        slots, widths = self._assign_slots(output)
        held, self._held = self._held, []
        ops = (abi.Op * len(self._ops))(*self._ops)
        storages = list(map(weakref.ref, held))
        return Program(ops, slots, widths, output, self._multiply_adds, self._stateful_ops, storages), held

    def matrix(self, weight: Tensor, bias: Tensor | None = None, stack: int = 0, transposed: bool = False) -> Matrix:
        """A weight of shape [outputs, inputs], or if `transposed` [inputs, outputs]; or a stack of `stack` of them."""
        name, leading = self.names.get(id(weight), "a weight"), (stack,) if stack else ()
        if isinstance(weight, MXTensor):
            packed, activations = weight.packed, weight.activations
            packed.check()
            readable = all(part is None or _is_readable(part) for part in packed[:3])
            if weight.axis != weight.dim() - 1 - transposed or packed.shape[:-2] != leading or not readable:
                raise Unfusable(f"{name} is not on the CPU in contiguous blocks along its inputs")
            if not cpu.fuses(packed.format, activations):
                raise Unfusable(
                    f"{name} is {packed.format.spec} with activations in {activations and activations.spec}"
                )
            matrix = Matrix(packed, None, activations)
        elif transposed:
            raise Unfusable(f"{name} is dense and stored transposed")
        else:
            matrix = Matrix(self._checked(weight, (*leading, *weight.shape[-2:])))
        _require(len(matrix.shape) == len(leading) + 2)
        return matrix if bias is None else matrix._replace(bias=self._checked(bias, matrix.shape[:-1]))

    def values(self, x: Tensor | None, shape: tuple[int, ...]) -> abi.Values:
        """The record for a dense parameter, which must have this shape."""
        return self._values_record(None if x is None else self._checked(x, shape))

    def embed(self, table: Matrix, factor: float = 1) -> Buffer:
        """The table's row for each token id, times `factor`."""
        self._multiply_adds -= table.shape[0] * table.shape[1]
        table = table._replace(activations=None)
        return self.emit("embed", [], [table.shape[1]], factors=[factor], matrices=[table])[0]

    def norm(self, x: Buffer, weight: Tensor | None, epsilon: float, size: int = 0, offset: float = 0) -> Buffer:
        """RMSNorm of each run of `size` columns (by default the whole row), times `offset + weight`."""
        size = size or x.width
        _require(x.width % size == 0)
        values = [self.values(weight, (size,))]
        return self.emit("norm", [x], [x.width], sizes=[size], factors=[epsilon, offset], values=values)[0]

    def linear(self, x: Buffer, *matrices: Matrix) -> list[Buffer]:
        """The products of x with up to four matrices, in one parallel loop."""
        _require(all(matrix.shape[1:] == (x.width,) for matrix in matrices))
        return self.emit("linear", [x], [matrix.shape[0] for matrix in matrices], matrices=matrices)

    def add_linear(self, residual: Buffer, x: Buffer, matrix: Matrix, factor: float = 1) -> None:
        """residual += factor * matrix(x)"""
        _require(matrix.shape == (residual.width, x.width))
        self.emit("add_linear", [x], [residual], factors=[factor], matrices=[matrix])

    def gated(self, x: Buffer, gate: Matrix, up: Matrix, activation: str) -> Buffer:
        """activation(gate(x)) * up(x)"""
        _require(gate.shape == up.shape and up.shape[1:] == (x.width,))
        return self.emit("gated", [x], [up.shape[0]], sizes=[ACTIVATIONS.index(activation)], matrices=[gate, up])[0]

    def rope(self, x: Buffer, angles: Buffer, head_size: int) -> None:
        """Rotate the first `angles.width` values of each head. `angles` holds the cosines and then the sines."""
        _require(x.width % head_size == 0 and angles.width <= head_size and angles.width % 2 == 0)
        self.emit("rope", [angles], [x], sizes=[head_size])

    def attend(
        self,
        queries: Buffer,
        keys: Buffer | None,
        values: Buffer | None,
        layer: int,
        shape: tuple[int, int],
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
    ) -> Buffer:
        """Causal attention over the KV cache of `layer`, whose `shape` is (key heads, head size).

        The keys and values are appended to the cache first, unless they are None. If `bidirectional`, a token also sees
        the later ones up to the step's `last_seen`.
        """
        width, heads = shape[0] * shape[1], queries.width // shape[1]
        _require(width > 0 and queries.width % width == 0 and window >= 0)
        _require(keys is values is None or all(x is not None and x.width == width for x in (keys, values)))
        return self.emit(
            "attention",
            [queries, keys, values],
            [queries.width],
            state=layer,
            sizes=[heads, *shape, window],
            factors=[scale, bidirectional],
            values=[self.values(sinks, (heads,))],
        )[0]

    def add_experts(
        self,
        residual: Buffer,
        x: Buffer,
        router: Matrix,
        gate_up: Matrix,
        down: Matrix,
        top_k: int,
        renormalize: bool = True,
        factor: float = 1,
        clamp: tuple[float, float] | None = None,
        activation: str = "silu",
        router_input: Buffer | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """residual += factor * the mixture of the `top_k` gated MLPs that the router chooses for each token.

        With `renormalize`, the router's softmax is over the chosen experts. `clamp` is the (alpha, limit) of a clamped
        SwiGLU, whose gate and up rows alternate; otherwise the gate rows come first. The router reads x unless it has
        an input of its own, and `scales` has a factor for each expert.
        """
        count, inner, width = router.shape[0], down.shape[-1], x.width
        _require(
            router.shape == (count, width)
            and 0 < top_k <= count
            and residual.width == (router_input or x).width == width
        )
        _require(gate_up.shape == (count, 2 * inner, width) and down.shape == (count, width, inner))
        self._multiply_adds += (top_k - 1) * 3 * inner * width
        self.emit(
            "add_experts",
            [x, router_input or x],
            [residual],
            sizes=[top_k, renormalize, clamp is not None, ACTIVATIONS.index(activation)],
            factors=[factor, *(clamp or ())],
            values=[self.values(scales, (count,))],
            matrices=[router, gate_up, down],
        )

    def add(self, x: Buffer, y: Buffer, factor: float = 1) -> None:
        """x += factor * y"""
        _require(x.width == y.width)
        self.emit("add", [y], [x], factors=[factor])

    def multiply(self, x: Buffer, y: Buffer, activation: str = "identity") -> Buffer:
        """activation(x) * y, where x may have one column."""
        _require(x.width in (1, y.width))
        return self.emit("multiply", [x, y], [y.width], sizes=[ACTIVATIONS.index(activation)])[0]

    def activate(self, x: Buffer, activation: str, before: float = 1, after: float = 1) -> Buffer:
        """after * activation(before * x), which also scales and soft-caps."""
        return self.emit("activate", [x], [x.width], sizes=[ACTIVATIONS.index(activation)], factors=[before, after])[0]

    def scale(self, x: Buffer, weight: Tensor) -> Buffer:
        """x times a parameter that has one value, or one for each column."""
        values = self.values(weight, tuple(weight.shape) if weight.numel() == 1 else (x.width,))
        return self.emit("scale", [x], [x.width], sizes=[weight.numel()], values=[values])[0]

    def columns(self, x: Buffer, begin: int, count: int, period: int = 0) -> Buffer:
        """A copy of `count` columns from `begin`, in each run of `period` columns (by default the whole row)."""
        period = period or x.width
        _require(x.width % period == 0 and 0 <= begin < begin + count <= period)
        return self.emit("columns", [x], [x.width // period * count], sizes=[begin, count, period])[0]

    def zero_padding(self, x: Buffer) -> None:
        """Set the rows of padding tokens to zero."""
        self.emit("zero_padding", [], [x])

    def short_convolution(self, x: Buffer, weight: Tensor, state: int) -> Buffer:
        """SiLU of a causal convolution of each column. `weight` is [columns, 1, taps]; the state [columns, taps]."""
        if not 0 < (taps := weight.shape[-1]) <= 4:
            raise Unfusable(f"a convolution has {taps} taps, and the kernel takes up to 4")
        values = [self.values(weight, (x.width, 1, taps))]
        return self.emit("convolution", [x], [x.width], state=state, sizes=[taps], values=values)[0]

    def delta_rule(
        self, qkv: Buffer, a: Buffer, b: Buffer, log_rate: Tensor, bias: Tensor, state: int, shape: tuple[int, int, int]
    ) -> Buffer:
        """The gated delta rule of kernels/cpu/recurrent.h, on a state of this shape: (heads, key size, value size).

        A row of `qkv` has the queries, the keys and the values. Several heads may share a query and a key.
        """
        heads, key_size, value_size = shape
        key_heads, extra = divmod(qkv.width - heads * value_size, 2 * key_size)
        _require(a.width == b.width == heads and key_heads > 0 and not extra and heads % key_heads == 0)
        sizes, values = [key_heads, key_size, value_size], [self.values(x, (heads,)) for x in (log_rate, bias)]
        return self.emit("delta_rule", [qkv, a, b], [heads * value_size], state=state, sizes=sizes, values=values)[0]

    def _new_buffer(self, width: int) -> Buffer:
        _require(width > 0)
        self._widths.append(width)
        return Buffer(len(self._widths) - 1, width)

    def _checked(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not _is_readable(x) or x.dtype not in DENSE_DTYPES or x.shape != shape:
            name = self.names.get(id(x), "a weight")
            raise Unfusable(f"{name} is not a contiguous float tensor of shape {shape} on the CPU")
        return x.detach()

    def _pin(self, x: Any) -> Any:
        """An alias of x, whose memory is held even if another thread assigns to `x.data`."""
        if x is not None:
            x = x.detach()
            self._held.append(x.untyped_storage())
        return x

    def _values_record(self, x: Tensor | None) -> abi.Values:
        return abi.Values() if x is None else abi.Values(self._pin(x).data_ptr(), DENSE_DTYPES.index(x.dtype))

    def _matrix_record(self, matrix: Matrix) -> abi.Matrix:
        weight, bias, activations = matrix
        if isinstance(weight, Packed):
            qdata, scale, tensor_scale = map(self._pin, weight[:3])
            record = native.matrix_record(Packed(qdata, scale, tensor_scale, *weight[3:]), activations)
        else:
            record = abi.Matrix(dense=self._values_record(weight), inputs=weight.shape[-1], outputs=weight.shape[-2])
        record.bias = self._values_record(bias)
        self.rounds_activations |= activations is not None
        return record

    def _assign_slots(self, output: Buffer) -> tuple[list[int], list[int]]:
        """Renumber the ops' operands so that a dead buffer's memory is used again. Returns slots and their widths."""
        operands = [[each for each in (*op.inputs, *op.outputs) if each.width] for op in self._ops]
        last_use = {each.buffer: index for index, used in enumerate(operands) for each in used}
        last_use |= dict.fromkeys([*self._inputs, output.number], len(operands))
        slots = {number: slot for slot, number in enumerate(self._inputs)}
        widths, free = [self._widths[number] for number in self._inputs], collections.defaultdict[int, list[int]](list)
        for index, used in enumerate(operands):
            dead = {each.buffer for each in used if last_use[each.buffer] == index}
            for each in used:
                if each.buffer not in slots:
                    if not free[each.width]:
                        free[each.width].append(len(widths))
                        widths.append(each.width)
                    slots[each.buffer] = free[each.width].pop()
                each.buffer = slots[each.buffer]
            for number in dead:
                free[self._widths[number]].append(slots[number])
        return [slots[number] for number in range(len(self._widths))], widths


def _require(sizes_agree: bool) -> None:
    if not sizes_agree:
        raise Unfusable("the sizes of the layers do not agree")


def _is_readable(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided and _torch_private.is_plain(x) and x.is_contiguous()
