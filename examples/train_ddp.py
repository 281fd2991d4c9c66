"""Trains a small byte-level language model under DDP, with gradients that travel as MXFP4.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py --checkpoints /tmp/mxquant-ddp

It uses NCCL if each rank has a GPU, and else gloo. Run it again with more --steps to go on from the checkpoint.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mxquant import comm

CODECS = {
    "none": None,
    "mxfp4": comm.MXCodec(),
    "mxfp4-stochastic": comm.MXCodec(stochastic_casting=True),
    "int8": comm.Int8Codec(),
    "bfloat16": comm.CastCodec(torch.bfloat16),
}
CONTEXT, BATCH = 8, 256


def load_text(device: torch.device) -> tuple[Tensor, Tensor]:
    """Python's own help pages, as rows of CONTEXT bytes and the next one: some to train on, and some held out."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text), device=device).unfold(0, CONTEXT + 1, 1)
    return rows[:-20_000], rows[-20_000:]


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    return F.cross_entropy(model(rows[:, :-1]), rows[:, -1])


def train(
    codec: str,
    steps: int,
    device: torch.device,
    error_feedback: bool | None = None,
    seed: int = 0,
    folder: Path | None = None,
) -> float:
    """Returns the loss on the held-out text."""
    torch.manual_seed(seed)
    training, held_out = load_text(device)
    layers = nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256), nn.GELU(), nn.Linear(256, 128)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    parts = {"model": model, "optimizer": optimizer}
    if CODECS[codec]:
        parts["hook"] = comm.register_ddp_hook(model, CODECS[codec], error_feedback)

    # The hook's residuals differ between ranks, so each rank keeps its own file.
    path, done = folder and folder / f"{codec}-rank{dist.get_rank()}.pt", 0
    if path and path.exists():
        saved = torch.load(path, map_location=device)
        done = saved["steps"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step in range(done, steps):
        generator = torch.Generator().manual_seed(seed * 1_000_000 + step)
        batches = torch.randint(len(training), (dist.get_world_size(), BATCH), generator=generator)
        optimizer.zero_grad()
        loss_of(model, training[batches[dist.get_rank()]]).backward()
        optimizer.step()

    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"steps": max(done, steps), **state}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    with torch.no_grad():
        return loss_of(model.module, held_out).item()


def start() -> torch.device:
    """Join the ranks that torchrun started, and return this one's device."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this script with torchrun, for example: torchrun --standalone --nproc-per-node 2 ...")
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--codec", choices=CODECS, default="mxfp4")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoints", type=Path, help="a folder to resume from and save to")
    args = parser.parse_args()
    loss = train(args.codec, args.steps, start(), folder=args.checkpoints)
    if dist.get_rank() == 0:
        print(f"held-out loss with codec {args.codec}: {loss:.4f}")
    dist.destroy_process_group()
