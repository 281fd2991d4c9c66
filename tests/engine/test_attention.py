"""The attention op by itself, against torch."""

import pytest
import torch

from mxquant.backends import abi
from mxquant.engine import Builder, Runner


@pytest.mark.parametrize("tokens", [7, 90])  # one for each path of the kernel
def test_causal_attention(kernels, tokens):
    builder, operands = Builder(), torch.randn(3, tokens, 32, generator=torch.Generator().manual_seed(0))
    inputs, cache = [builder.input(32) for _ in operands], [builder.input(32), builder.input(32)]
    program, _ = builder.finish(builder.attend(*inputs, layer=0, shape=(1, 32), scale=0.2))
    runner = Runner(program, tokens)  # It holds the cache too, since an emulator shares only memory that it knows.
    for buffer, x in zip(inputs, operands, strict=True):
        runner.bind(buffer, x.data_ptr())
    records = (abi.Cache * 1)(abi.Cache(*(runner.view(part, tokens).data_ptr() for part in cache), 0, tokens))
    runner.run(abi.Step(sequences=1, tokens=tokens, caches=records))

    queries, keys, values = operands.double()
    scores = queries @ keys.T * 0.2 + torch.full((tokens, tokens), -torch.inf).triu(1)
    torch.testing.assert_close(runner.view(program.output, tokens), (scores.softmax(1) @ values).float())
