import copy
import functools
import io
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same_bits, relative_error
from ranks import LOOPBACK, PATIENCE, of_all_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from mxquant import comm
from mxquant.comm import _exchange

MXFP4 = comm.MXCodec()
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_ddp.py")


def network():
    return nn.Sequential(nn.Linear(20, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 3))


def hooked(module, codec=MXFP4, error_feedback=True, **options):
    """DDP starts with one bucket, and makes several of this size after the first step."""
    model = DistributedDataParallel(copy.deepcopy(module), bucket_cap_mb=0.001, **options)
    return model, comm.register_ddp_hook(model, codec, error_feedback)


def gradient(model, x, factor=1):
    model.zero_grad()
    (factor * model(x).square().mean()).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def check_error_feedback(rank, size):
    """Nothing is lost: what has not been delivered is in the residuals, whatever became of the buckets."""
    module, inputs = network(), torch.randn(size, 8, 20)
    exact = gradient(module, inputs.flatten(0, 1))
    for codec, view in ((MXFP4, False), (comm.MXCodec(stochastic_casting=True), True), (comm.Int8Codec(10), True)):
        model, state = hooked(module, codec, gradient_as_bucket_view=view)
        with mock.patch.object(_exchange, "_CPU_SEGMENT", 1000):
            delivered = sum(gradient(model, inputs[rank]) for _ in range(20))
        assert model._has_rebuilt_buckets
        assert all(torch.equal(delivered, other) for other in of_all_ranks(delivered))
        owed = sum(of_all_ranks(torch.cat(list(state.state_dict().values())))) / size
        assert relative_error(delivered + owed, 20 * exact) < 1e-5
        assert relative_error(delivered, 20 * exact) < 0.02

    model, state = hooked(module, error_feedback=False)
    first, second = (gradient(model, inputs[rank]) for _ in range(2))
    assert torch.equal(first, second) and 0.1 < relative_error(first, exact) < 0.2 and state.state_dict() == {}


def check_the_default_has_no_memory(rank, size):
    """After spikes, a changing loss scale, decay or a step without a gradient, each step is as if it were the first."""
    module, x = network(), torch.randn(size, 8, 20)[rank]
    state = comm.register_ddp_hook(model := DistributedDataParallel(copy.deepcopy(module)), MXFP4)
    for factor in 1, 1e4, 1, 3, 1, 0, 1, 0.5, 0.25, 1e-6, 1e30, 1:
        expected = gradient(hooked(module, error_feedback=False)[0], x, factor)
        assert_same_bits(gradient(model, x, factor), expected)
    assert state.state_dict() == {}


def check_error_feedback_drops_a_spike(rank, size):
    module, inputs = network(), torch.randn(size, 8, 20)
    exact, (model, _) = gradient(module, inputs.flatten(0, 1)), hooked(module)
    for spike in 1e4, 1e4 if rank == 1 else 1, 100, 1e30:
        gradient(model, inputs[rank], spike)
        first, *later = (relative_error(gradient(model, inputs[rank]), exact) for _ in range(3))
        assert first < 0.6 and max(later) < 0.35, spike


def check_the_default_resumes_from_residuals(rank, size):
    module, x = network(), torch.randn(size, 8, 20)[rank]
    (model, state), (resumed, resumed_state) = hooked(module), hooked(module, error_feedback=None)
    gradient(model, x)
    resumed_state.load_state_dict(state.state_dict())
    assert_same_bits(gradient(resumed, x), gradient(model, x))
    with pytest.raises(ValueError, match="unexpected"):
        hooked(module, error_feedback=False)[1].load_state_dict(state.state_dict())


def check_a_cast_that_overflows_is_not_clipped(rank, size):
    module, x = network(), torch.randn(size, 8, 20)[rank]
    for codec, factor in (comm.CastCodec(torch.half), 1e8), (comm.CastCodec(torch.half, loss_scale=1e4), 1e4):
        model, _ = hooked(module, codec, None)
        assert not gradient(model, x, factor if rank else 1).isfinite().all()
        assert gradient(model, x).isfinite().all()


def check_later_gradients(rank, size):
    check_the_default_has_no_memory(rank, size)
    check_error_feedback_drops_a_spike(rank, size)
    check_the_default_resumes_from_residuals(rank, size)
    check_a_cast_that_overflows_is_not_clipped(rank, size)


def check_resuming(rank, size):
    module, inputs = network(), torch.randn(6, size, 8, 20)[:, rank]
    model, state = hooked(module)
    for x in inputs[:3]:
        gradient(model, x)
    torch.save(state.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (resumed, resumed_state), (forgetful, _) = hooked(module), hooked(module)
    resumed_state.load_state_dict(saved)
    for bad, message in (({}, "missing .*0.bias"), ({**saved, "0.weight": -saved["0.weight"], "4.bias": x}, "shape")):
        with pytest.raises(ValueError, match=message):
            resumed_state.load_state_dict(bad)
    for x in inputs[3:]:
        expected = gradient(model, x)
        assert_same_bits(gradient(resumed, x), expected)
        assert not torch.equal(gradient(forgetful, x), expected)


def check_copies_and_subgroups(rank, size):
    """An averaged model is a deep copy of DDP, hook included."""
    module, x = network(), torch.randn(size, 8, 20)[rank]
    model, _ = hooked(module)
    expected = gradient(model, x)
    assert torch.equal(torch.optim.swa_utils.AveragedModel(model)(x), model.module(x))
    torch.save(model, io.BytesIO())

    alone = [dist.new_group([member]) for member in range(size)][rank]
    model, _ = hooked(module, comm.CastCodec(torch.float32), process_group=alone)
    assert torch.equal(gradient(model, x), gradient(module, x)) and not torch.equal(gradient(model, x), expected)


def check_grad_scaler(rank, size):
    module, x = network(), torch.randn(size, 8, 20)[rank]
    for codec, poison in ((MXFP4, torch.inf), (comm.Fp8Codec(), torch.nan), (comm.CastCodec(torch.half), -torch.inf)):
        model, state = hooked(module, codec)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu", 1024.0)
        first = gradient(model, x)
        gradient(model, x)
        loss = model(x).square().mean()
        if rank == 1:
            # One value of one rank overflows, and a gradient in another bucket comes close.
            loss = loss + model.module[2].bias[7] * poison + (model.module[4].weight.square() * 1e30).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 512
        if rank == 0:
            assert not any(residual.any() for residual in state.state_dict().values())
        assert_same_bits(gradient(model, x), first)


def check_overlap(rank, size):
    """Backward runs on while a bucket travels, and the bucket arrives before backward ends."""
    model, _ = hooked(network())
    x = torch.randn(8, 20)
    for _ in range(2):
        gradient(model, x)
    progressed, arrived, all_reduce = threading.Event(), threading.Event(), _exchange.Exchange.all_reduce

    def held_back(*args):
        assert progressed.wait(PATIENCE)
        all_reduce(*args)
        arrived.set()

    def at_the_first_layer(_):
        progressed.set()
        assert arrived.wait(PATIENCE)

    model.module[0].weight.register_hook(at_the_first_layer)
    with mock.patch.object(_exchange.Exchange, "all_reduce", held_back):
        gradient(model, x)
    assert arrived.is_set()


class Odd(nn.Module):
    """Parameters that are sparse, frozen, unused, empty, tied, channels-last and bfloat16."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4, sparse=True)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.empty = nn.Parameter(torch.empty(0))
        self.conv = self.tied = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
        self.head = nn.Linear(4, 2, dtype=torch.bfloat16)

    def forward(self, ids):
        x = self.conv(self.frozen(self.table(ids)).permute(0, 3, 1, 2)).flatten(1)
        return self.head(x.bfloat16()).float() + self.empty.sum()


def check_odd_models(rank, size):
    module, ids = Odd(), torch.randint(0, 10, (size, 5, 2, 2))
    model, state = hooked(module, comm.Int8Codec(), find_unused_parameters=True)
    module(ids.flatten(0, 1)).square().mean().backward()
    for _ in range(2):
        model.zero_grad()
        model(ids[rank]).square().mean().backward()
        for name in ("table.weight", "conv.weight", "head.weight"):
            ours, exact = (m.get_parameter(name).grad.to_dense() for m in (model.module, module))
            assert relative_error(ours, exact) < 0.02, name
    assert model.module.unused.weight.grad is None and "frozen.weight" not in state.state_dict()

    with pytest.raises(TypeError, match="must be a DistributedDataParallel, not Odd"):
        comm.register_ddp_hook(module, MXFP4)
    with pytest.raises(TypeError, match=r"parameter 0\.weight has dtype torch\.float64"):
        hooked(network().double())


def check_uneven_inputs(rank, size):
    model, _ = hooked(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join():
        for x in torch.randn(2 + rank, 8, 20):
            gradient(model, x)
            optimizer.step()
    weight = model.module[0].weight.detach()
    assert weight.isfinite().all() and all(torch.equal(weight, other) for other in of_all_ranks(weight))


def check_join_like_torchs_hook(rank, size):
    """Rank 0 has no batch at all. With a codec that loses nothing, every gradient is that of torch's own hook."""
    module, inputs = nn.Sequential(nn.BatchNorm1d(20), network()), torch.randn(size, 4, 8, 20)[rank, : 2 * rank]
    for divide, options in (True, {"gradient_as_bucket_view": True}), (False, {"find_unused_parameters": True}):
        theirs = DistributedDataParallel(copy.deepcopy(module), bucket_cap_mb=0.001, **options)
        theirs.register_comm_hook(None, default_hooks.allreduce_hook)
        results = []
        for model in theirs, hooked(module, comm.CastCodec(torch.float32), **options)[0]:
            with model.join(divide_by_initial_world_size=divide):
                results.append([gradient(model, x) for x in inputs])
        torch.testing.assert_close(*results)

    # A rank that has joined still delivers its residuals, so error feedback loses nothing.
    model, state = hooked(module := network())
    exact = sum(of_all_ranks(sum(gradient(module, x) for x in inputs)))
    with model.join():
        delivered = sum(gradient(model, x) for x in inputs)
    owed = sum(of_all_ranks(torch.cat(list(state.state_dict().values()))))
    assert relative_error(size * of_all_ranks(delivered)[-1] + owed, exact) < 1e-5


def check_training(rank, size):
    teacher, module, x = network(), network(), 3 * torch.randn(size, 512, 20)
    targets = (10 * teacher(x)).detach() + 0.3 * torch.randn(size, 512, 3)
    losses = [F.mse_loss(module(x), targets).item()]
    for model in (DistributedDataParallel(copy.deepcopy(module)), hooked(module)[0]):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for batch in torch.arange(512).view(8, 64).repeat(12, 1):
            optimizer.zero_grad()
            F.mse_loss(model(x[rank, batch]), targets[rank, batch]).backward()
            optimizer.step()
        losses.append(F.mse_loss(model.module(x), targets).item())
    initial, float32, mxfp4 = losses
    assert float32 < initial / 5 and mxfp4 == pytest.approx(float32, rel=0.02)


@pytest.mark.parametrize(
    ("check", "size"),
    [
        (check_error_feedback, 3),
        (check_later_gradients, 2),
        (check_resuming, 2),
        (check_copies_and_subgroups, 2),
        (check_grad_scaler, 3),
        (check_overlap, 2),
        (check_odd_models, 2),
        (check_uneven_inputs, 2),
        (check_join_like_torchs_hook, 3),
        (check_training, 2),
    ],
)
@pytest.mark.processes
def test_hook(check, size):
    run_ranks(check, size)


def check_device(kind, rank, size):
    """The collectives and the hook give on a device what they give on the CPU."""
    if kind == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    module, inputs, results = nn.Linear(1, 500, bias=False), torch.randn(3, size, size * 500)[:, rank], []
    for device in ("cpu", kind):
        x, model = inputs.to(device, copy=True), DistributedDataParallel(copy.deepcopy(module).to(device))
        comm.register_ddp_hook(model, MXFP4)
        for row in x:
            (model(x.new_ones(1)) * row[:500]).sum().backward()
        outputs = [x.new_empty(size * n) for n in (500, 500)] + [x.new_empty(500)]
        if x.is_cuda:
            # The input arrives late, so a side stream that did not wait for it would read zeros.
            source, x = x, torch.zeros_like(x)
            torch.cuda._sleep(10**8)
            x.copy_(source)
        works = [
            comm.all_reduce(x[0], async_op=True),
            comm.all_to_all_single(outputs[0], x[1], async_op=True, codec=comm.Int8Codec()),
            comm.all_gather_single(outputs[1], x[1, :500], async_op=True, codec=comm.Fp8Codec()),
        ]
        comm.reduce_scatter_single(outputs[2], x[2])
        works[0].get_future().wait()
        assert works[1].wait() and works[2].wait()
        results.append(torch.cat([model.module.weight.grad.flatten(), x[0], *outputs]))
    assert_same_bits(*results)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or not dist.is_nccl_available(), reason="needs a GPU and NCCL")
def test_nccl():
    run_ranks(functools.partial(check_device, "cuda"), min(2, torch.cuda.device_count()), backend="cpu:gloo,cuda:nccl")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_three_ranks_with_gpu_tensors():
    """Unlike NCCL, gloo lets ranks share a GPU."""
    run_ranks(functools.partial(check_device, "cuda"), 3)


def check_death(rank, size):
    model, _ = hooked(network())
    loss = model(torch.randn(8, 20)).sum()
    dist.barrier()
    if rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"(?i)connection|closed|read error"):
        loss.backward()


@pytest.mark.processes
def test_a_rank_that_dies_makes_backward_raise():
    run_ranks(check_death, 2, deaths=1)


def check_example(folder, rank, size):
    train, cpu = runpy.run_path(EXAMPLE)["train"], torch.device("cpu")
    assert torch.load(folder / f"mxfp4-rank{rank}.pt")["steps"] == 3
    assert train("mxfp4", 6, cpu, folder=folder) == train("mxfp4", 6, cpu)


@pytest.mark.slow
def test_the_example_runs_under_torchrun_and_resumes_exactly(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", EXAMPLE, "--steps=3", f"--checkpoints={tmp_path}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=environment, check=True, timeout=PATIENCE)
    run_ranks(functools.partial(check_example, tmp_path), 2)
