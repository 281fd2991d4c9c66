"""Each collective gives, to the bit, what its definition gives on all ranks' inputs."""

import datetime
import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, relative_error
from ranks import of_all_ranks, run_ranks

from mxquant import comm
from mxquant.comm import _channel, _exchange

MXFP4 = comm.MXCodec()
CODECS = [MXFP4, comm.MXCodec("fp6_e2m3"), comm.Int8Codec(10), comm.Fp8Codec(), comm.CastCodec(torch.float16, 4.0)]


def rounded(codec, x):
    """x through the codec, whose rows of 1, 10 or 32 all divide 160."""
    flat = x.flatten()
    padded = torch.cat([flat, flat[-1:].repeat(-len(flat) % 160)])
    return codec.decode(codec.encode(padded))[: len(flat)].view(x.shape)


def total(codec, inputs):
    return functools.reduce(torch.add, [rounded(codec, x) for x in inputs])


def check_definitions(codecs, rank, size):
    """All ranks are seeded alike, so each can make the others' inputs."""
    for codec in codecs:
        for shape, dtype in [((0,), None), ((), None), ((33,), torch.bfloat16), ((70, 51), None), ((1280,), None)]:
            inputs = [torch.randn(shape, dtype=dtype) + 3 for _ in range(size)]
            for op, divisor in ((dist.ReduceOp.SUM, 1), (dist.ReduceOp.AVG, size)):
                x = inputs[rank].clone()
                assert comm.all_reduce(x, op, codec=codec) is None
                assert_same_bits(x, rounded(codec, total(codec, inputs) / divisor).to(x.dtype), codec)

            out = torch.empty(size, *shape, dtype=dtype)
            comm.all_gather_single(out, inputs[rank], codec=codec)
            assert_same_bits(out, torch.stack([rounded(codec, x) for x in inputs]).to(out.dtype), codec)

            inputs, out = torch.randn(size, size, *shape, dtype=dtype), torch.empty(shape, dtype=dtype)
            comm.reduce_scatter_single(out, inputs[rank], dist.ReduceOp.AVG, codec=codec)
            assert_same_bits(out, (total(codec, inputs[:, rank]) / size).to(out.dtype), codec)

        # Ragged splits, some of them empty, and a rank with nothing to send.
        counts = torch.randint(0, 3, (size, size)) * torch.randint(1, 40, (size, size))
        counts[0], counts[-1, 0] = 0, 7
        splits = [[torch.randn(count, 3) for count in row] for row in counts]
        out = torch.empty(counts[:, rank].sum(), 3)
        comm.all_to_all_single(out, torch.cat(splits[rank]), counts[:, rank].tolist(), counts[rank], codec=codec)
        assert_same_bits(out, torch.cat([rounded(codec, row[rank]) for row in splits]), codec)

        inputs, out = torch.randn(size, size, 50), torch.empty(size, 50)
        comm.all_to_all_single(out, inputs[rank], codec=codec)
        assert_same_bits(out, torch.stack([rounded(codec, x) for x in inputs[:, rank]]), codec)


def check_all_paths(rank, size):
    with mock.patch.object(_exchange, "_CPU_SEGMENT", 700):
        check_definitions(CODECS if size == 3 else CODECS[:3:2], rank, size)
    # What runs for GPU tensors, the backend's own collectives, here on gloo.
    with mock.patch.object(_exchange, "CpuChannel", _channel.Channel):
        check_definitions(CODECS[2:3], rank, size)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.processes
def test_results_follow_the_definitions(size):
    run_ranks(check_all_paths, size)


def check_special_values(rank, size):
    # 256 + 1 + 1 is 256 in bfloat16 arithmetic.
    x = torch.full((5,), 1 if rank else 256, dtype=torch.bfloat16)
    comm.all_reduce(x, codec=comm.CastCodec(torch.bfloat16))
    assert x.tolist() == [258] * 5

    x = torch.ones(96)
    x[40] = torch.inf if rank == 1 else 1
    comm.all_reduce(x)
    assert x[32:64].isnan().all() and (x[:32] == 3).all() and (x[64:] == 3).all()

    x, out = torch.full((size,), 6e4, dtype=torch.float16), torch.empty(1, dtype=torch.float16)
    comm.reduce_scatter_single(out, x)
    comm.all_reduce(x)
    assert out == 65504 and (x == 65504).all()

    # The ranks are seeded alike, and still round with different noise.
    codec, original, out = comm.MXCodec(stochastic_casting=True), torch.randn(3000), torch.empty(size, 3000)
    comm.all_gather_single(out, original, codec=codec)
    assert relative_error(out.mean(0), original) < 0.65 * relative_error(out[0], original)
    x = original.clone()
    comm.all_reduce(x, dist.ReduceOp.AVG, codec=codec)
    assert all(torch.equal(x, other) for other in of_all_ranks(x))
    assert x @ original / (original @ original) == pytest.approx(1, abs=0.015)


def check_layouts_and_groups(rank, size):
    inputs = torch.randn(size, 40, 6)
    expected = rounded(MXFP4, total(MXFP4, inputs.mT))
    with torch.inference_mode():
        inference = inputs[rank].T.contiguous()
    for x in (inputs[rank].clone().T, torch.nn.Parameter(inputs[rank].T.contiguous()), inference):
        comm.all_reduce(x)
        assert_same_bits(x, expected)

    out = inputs.clone()
    comm.all_gather_single(out, out[rank])
    assert_same_bits(out, torch.stack([rounded(MXFP4, x) for x in inputs]))

    group, x = dist.new_group([0, 2]), torch.full((100,), rank + 1.0)
    if rank == 1:
        with pytest.warns(UserWarning, match="not in the group"):
            comm.all_reduce(x, group=group)
    else:
        comm.all_reduce(x, group=group)
    assert (x == (2 if rank == 1 else 4)).all()


def check_async(rank, size):
    inputs = torch.randn(4, size, 5000)
    tensors, works = inputs[:, rank].clone(), []
    # The others start only after rank 0 has returned from all its calls, and has used the group for something else.
    if rank:
        dist.barrier()
    for x in tensors:
        works.append(comm.all_reduce(x, async_op=True))
    if not rank:
        assert not works[0].is_completed()
        with pytest.raises(RuntimeError, match="did not finish within"):
            works[0].wait(datetime.timedelta(milliseconds=1))
        dist.barrier()
    assert of_all_ranks(rank) == list(range(size))
    assert works[-1].get_future().wait()[0].data_ptr() == tensors[-1].data_ptr()
    for work in works[::-1] if rank else works:
        assert isinstance(work, dist.Work) and work.wait() and work.is_completed()
    assert_same_bits(tensors, torch.stack([rounded(MXFP4, total(MXFP4, x)) for x in inputs]))


def check_errors(rank, size):
    x = torch.ones(96)
    ragged = [32, 32 + (rank == 2), 32]
    for call, error, message in [
        (lambda: comm.all_gather_single(x, x[:31]), ValueError, "output_tensor has 96 elements, but it needs 93"),
        (lambda: comm.reduce_scatter_single(x[:31], x), ValueError, "input has 96 elements, but it needs 93"),
        (lambda: comm.all_to_all_single(x, x[:95]), ValueError, "length 95, which 3 ranks cannot share"),
        (lambda: comm.all_to_all_single(x, x, [48, 48]), ValueError, "2 entries, but the group has 3"),
        (lambda: comm.all_to_all_single(x, x, None, [1, 2, 3]), ValueError, "add up to 6, but input has length 96"),
        (lambda: comm.all_to_all_single(x, x.to("meta")), ValueError, "input is on meta"),
        (lambda: comm.all_reduce(x, dist.ReduceOp.MAX), ValueError, "use ReduceOp.SUM or ReduceOp.AVG"),
        (lambda: comm.all_reduce(x.long()), TypeError, "torch.int64"),
        (lambda: comm.all_reduce(x, codec=comm.MXCodec), TypeError, "must be an instance"),
        (lambda: comm.all_reduce(x[:1].expand(9)), ValueError, "tensor is expanded"),
        (lambda: comm.all_gather_single(x[:1].expand(96), x[:32]), ValueError, "output_tensor is expanded"),
        # No rank can see these by itself, and all must raise.
        (lambda: comm.all_reduce(x[: 90 + rank]), ValueError, "rank 0 has 90 values for rank 1, which expects 91"),
        (lambda: comm.all_reduce(x, codec=CODECS[rank]), ValueError, "differ in the collective, op, dtype or codec"),
        (lambda: comm.all_to_all_single(torch.ones(sum(ragged)), x, ragged), ValueError, "rank 2, which expects 33"),
    ]:
        with pytest.raises(error, match=message):
            call()
    comm.all_reduce(x, codec=comm.CastCodec(torch.float16, 4 if rank else 4.0))
    assert (x == 3).all()


@pytest.mark.parametrize("check", [check_special_values, check_layouts_and_groups, check_async, check_errors])
@pytest.mark.processes
def test_on_three_ranks(check):
    run_ranks(check, 3)


def check_death(sends, rank, size):
    """The last rank dies after some sends. With an odd number, one survivor has more of its data than the other."""
    real_isend = dist.isend

    def isend(*args, **kwargs):
        nonlocal sends
        if sends == 0:
            os._exit(1)
        sends -= 1
        work = real_isend(*args, **kwargs)
        work.wait()
        return mock.Mock()

    dist.barrier()
    with mock.patch.object(dist, "isend", isend if rank == size - 1 else real_isend), pytest.raises(RuntimeError):
        for _ in range(2):
            comm.all_reduce(torch.ones(1000))


@pytest.mark.parametrize("sends", [0, 1, 3, 5])
@pytest.mark.processes
def test_a_rank_that_dies_gives_the_others_an_error(sends):
    run_ranks(functools.partial(check_death, sends), 3, deaths=1)


@pytest.mark.processes
def test_comm_does_not_import_torchao():
    code = "import sys, mxquant.comm, mxquant.wire; assert 'torchao' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
