"""MX training under DDP and FSDP2, and resuming it or LoRA training from a checkpoint, on gloo ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from distributed_models import NVFP4, adam, adapted, batch, gradient, network, run, sharded
from helpers import assert_same_bits, relative_error
from ranks import of_all_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

from mxquant import MXConfig, MXTrainingConfig, comm, quantize_


def train(model, optimizer, steps, rank=None):
    losses = []
    for step in steps:
        x, target = batch(step, rank)
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), target)).backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def hooked(model):
    model = DistributedDataParallel(model)
    model.hook = comm.register_ddp_hook(model, comm.MXCodec())
    return model


def check_noise_differs_by_rank(rank, folder):
    x, layer = torch.randn(64, 64), nn.Linear(64, 64)
    exact = gradient(layer, x)
    for config in MXTrainingConfig(), MXTrainingConfig(hadamard=False), MXTrainingConfig(stochastic_casting=False):
        quantize_(layer, config)
        torch.manual_seed(1)
        mine = gradient(layer, x)
        torch.manual_seed(1)
        assert torch.equal(mine, gradient(layer, x))
        assert torch.corrcoef(torch.stack(of_all_ranks(mine - exact)))[0, 1].abs() < 0.1
        assert torch.equal(*of_all_ranks(torch.get_rng_state()))
    model = network(MXTrainingConfig(forward=MXConfig(stochastic_casting=True)))
    assert not torch.equal(*of_all_ranks(model(batch(0)[0]).detach()))


def check_wrappers_average_the_ranks_own_gradients(rank, folder):
    x, _ = batch(0, rank)
    for config in MXTrainingConfig(), MXTrainingConfig(forward=MXConfig()):
        expected = sum(of_all_ranks(gradient(network(config), x))) / 2
        for wrap in DistributedDataParallel, sharded:
            assert relative_error(gradient(wrap(network(config)), x), expected) < 1e-6
        model = sharded(network(config), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        assert relative_error(gradient(model, x), expected) < 0.3


def check_training_matches_one_process(rank, folder):
    def final_loss(model, rank=None):
        losses = train(model, adam(model), range(60), rank)
        assert losses[-20:].mean() < losses[0] / 5
        return sum(of_all_ranks(float(losses[-20:].mean()))) / 2

    alone = final_loss(network(MXTrainingConfig()))
    assert alone == pytest.approx(final_loss(network(None)), rel=0.05)
    for wrap in sharded, hooked:
        assert final_loss(wrap(network(MXTrainingConfig())), rank) == pytest.approx(alone, rel=0.05)


def check_resuming(rank, folder):
    def state_of(model, optimizer):
        weights, moments = get_state_dict(model, optimizer)
        own = {f"hook{rank}": model.hook} if hasattr(model, "hook") else {}
        return {"model": weights, "optimizer": moments, f"rng{rank}": torch.get_rng_state(), **own}

    builders = [
        lambda seed: sharded(network(MXTrainingConfig(), seed)),
        lambda seed: hooked(network(MXTrainingConfig(), seed)),
        lambda seed: sharded(adapted(MXConfig(), seed)),
        lambda seed: sharded(adapted(NVFP4, seed)),
    ]
    for index, build in enumerate(builders):
        optimizer = adam(model := build(0))
        train(model, optimizer, range(3), rank)
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / str(index))
        unbroken = train(model, optimizer, range(3, 7), rank)

        optimizer = adam(model := build(1))
        dcp.load(state := state_of(model, optimizer), checkpoint_id=folder / str(index))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        torch.set_rng_state(state[f"rng{rank}"])
        assert_same_bits(train(model, optimizer, range(3, 7), rank), unbroken)


@pytest.mark.processes
def test_two_ranks(tmp_path):
    run(
        2,
        tmp_path,
        check_noise_differs_by_rank,
        check_wrappers_average_the_ranks_own_gradients,
        check_training_matches_one_process,
        check_resuming,
    )
