"""Small models, batches and a runner for the tests of DDP and FSDP2."""

import functools

import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mxquant import MXConfig, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)


class Conv1D(nn.Module):
    """transformers' layer, which the ranks would take seconds to import. Its blocks run along dimension 0."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 8), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class LoRA(nn.Module):
    def __init__(self, base, inputs, outputs):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.lora_B(self.lora_A(x)))


def adapted(config, seed=0):
    """On two ranks its weights have even shards, uneven ones, a ragged block in a short one, and an empty one."""
    torch.manual_seed(seed)
    shapes = [(nn.Linear, 20, 64), (Conv1D, 64, 63), (Conv1D, 63, 41), (nn.Linear, 41, 7), (nn.Linear, 7, 1)]
    model = nn.Sequential(*(LoRA(kind(*shape), *shape) for kind, *shape in shapes))
    if config is not None:
        quantize_(model, config)
    return model


def network(config, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Sequential(nn.Linear(20, 71), nn.Tanh()), nn.Sequential(Conv1D(71, 50), nn.Tanh()), nn.Linear(50, 1)
    )
    if config is not None:
        quantize_(model, config)
    return model


def sharded(model, layers=None, **options):
    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    for module in (*(model if layers is None else layers), model):
        fully_shard(module, **options)
    return model


def whole(t):
    return t.full_tensor() if hasattr(t, "full_tensor") else t


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def gradient(model, x, call=None):
    model.zero_grad()
    (call or model)(x).square().mean().backward()
    return torch.cat([whole(p.grad).flatten() for p in trainable(model)])


def batch(step, rank=None):
    """A regression problem: a rank's half of the batch, or all of it."""
    x = torch.randn(128, 20, generator=torch.Generator().manual_seed(step))
    x = x if rank is None else x.chunk(2)[rank]
    return x, (x[:, :1] + x[:, 1:2].tanh()) / 2 + 0.2 * (100 * x[:, 2:3]).sin()


def adam(model):
    return torch.optim.Adam(trainable(model), 3e-3)


def run_checks(checks, folder, rank, size):
    for check in checks:
        torch.manual_seed(0)
        check(rank, folder / check.__name__)


def run(size, folder, *checks):
    """One start for many checks, since each rank takes seconds to import torchao."""
    run_ranks(functools.partial(run_checks, checks, folder), size)
