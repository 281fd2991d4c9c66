"""The engine's elementwise ops and its use of memory, against torch."""

import pytest
import torch
import torch.nn.functional as F

from mxquant import MXTensor
from mxquant.backends import abi
from mxquant.engine import Builder, Runner, Unfusable

X, WEIGHT = 4 * torch.randn(5, 42, generator=torch.Generator().manual_seed(0)), torch.linspace(-1, 2, 42)
PACKED = MXTensor.from_hp(X.repeat(2, 1), "int8")
CASES = {
    "gelu": (lambda b, x: b.activate(x, "gelu_tanh"), F.gelu(X, approximate="tanh")),
    "silu": (lambda b, x: b.activate(x, "silu", 2, 3), 3 * F.silu(2 * X)),
    "soft cap": (lambda b, x: b.activate(x, "tanh", 1 / 30, 30), 30 * torch.tanh(X / 30)),
    "head norms": (
        lambda b, x: b.norm(x, WEIGHT[:14].bfloat16(), 0.1, 14, 1),
        F.rms_norm(X.view(5, 3, 14), [14], 1 + WEIGHT[:14].bfloat16().float(), 0.1).flatten(1),
    ),
    "bare norm": (lambda b, x: b.norm(x, None, 1e-6), F.rms_norm(X, [42], eps=1e-6)),
    "scale": (lambda b, x: b.scale(b.scale(x, WEIGHT), WEIGHT[:1]), -X * WEIGHT),
    "columns": (lambda b, x: b.columns(x, 3, 5, 14), X.view(5, 3, 14)[..., 3:8].flatten(1)),
    "gate": (lambda b, x: b.multiply(b.columns(x, 41, 1), x, "sigmoid"), X[:, 41:].sigmoid() * X),
    "rows of a matrix": (
        lambda b, x: b.linear(x, b.matrix(PACKED, WEIGHT[:10]).rows(3, 9))[0],
        F.linear(X, PACKED.dequantize(), WEIGHT[:10])[:, 3:9],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_ops(kernels, name):
    (write, wanted), builder = CASES[name], Builder()
    program, _weights = builder.finish(write(builder, x := builder.input(42)))
    runner = Runner(program, 5)
    runner.view(x, 5).copy_(X)
    runner.run(abi.Step(sequences=1, tokens=5))
    torch.testing.assert_close(
        runner.view(program.output, 5), wanted, rtol=1e-4 if "matrix" in name else 1e-5, atol=1e-5 * wanted.abs().max()
    )


def test_buffers_are_reused_and_weights_are_held_only_on_request():
    builder = Builder()
    x, weight = builder.input(42), torch.ones(42)
    for _ in range(10):
        x = builder.scale(x, weight)
    program, held = builder.finish(x)
    assert program.slot_widths == [42] * 3
    del weight
    assert program.hold() is not None
    del held
    assert program.hold() is None


def test_sizes_that_do_not_agree_are_refused():
    builder = Builder()
    x = builder.input(40)
    for write in lambda: builder.linear(x, builder.matrix(PACKED)), lambda: builder.columns(x, 30, 11):
        with pytest.raises(Unfusable, match="sizes of the layers do not agree"):
            write()
