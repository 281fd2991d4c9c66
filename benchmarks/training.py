"""Trains a small byte-level GPT in float32 and by each training recipe.

    python benchmarks/training.py                              # the time of a step, on random bytes
    python benchmarks/training.py --text FILE                  # validation losses over three seeds
    python benchmarks/training.py --text FILE --only NVFP4     # float32, and one recipe with its variants

The last tenth of the file is held out. Runs with the same seed start from the same weights and see the same batches.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from _timing import machine, print_rows, print_table, race
from torch import Tensor, nn

from mxquant import MXTrainingConfig, NVFP4TrainingConfig, quantize_

VARIANTS = {
    "float32": None,
    "MXFP4": MXTrainingConfig(),
    "MXFP4, nearest rounding": MXTrainingConfig(stochastic_casting=False),
    "MXFP4, no rotation": MXTrainingConfig(hadamard=False),
    "MXFP4, neither": MXTrainingConfig(stochastic_casting=False, hadamard=False),
    "NVFP4": NVFP4TrainingConfig(),
    "NVFP4, no weight tiles": NVFP4TrainingConfig(tiled_weights=False),
    "NVFP4, no rotation": NVFP4TrainingConfig(hadamard=False),
    "NVFP4, nearest rounding": NVFP4TrainingConfig(stochastic_casting=False),
}
Config = MXTrainingConfig | NVFP4TrainingConfig | None
HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.lm_head = nn.Linear(width, 256)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of the windows from those before it."""
        logits = self.lm_head(self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def trainer(config: Config, seed: int, text: Tensor, args: argparse.Namespace) -> tuple[GPT, Callable[[], None]]:
    """A new model, and a function that trains it for one step."""
    torch.manual_seed(seed)
    model = GPT(args.width, args.layers, args.context).to(args.device)
    if config is not None:
        quantize_(model, config)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / args.steps, (1 + math.cos(math.pi * step / args.steps)) / 2)
    )
    windows, order = text.unfold(0, args.context + 1, 1), torch.Generator().manual_seed(seed)

    def step() -> None:
        batch = windows[torch.randint(len(windows), (args.batch,), generator=order)]
        optimizer.zero_grad()
        model(batch.to(args.device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if args.device.type != "cpu":
            torch.accelerator.synchronize()

    return model, step


def final_loss(config: Config, seed: int, text: Tensor, held_out: Tensor, args: argparse.Namespace) -> float:
    model, step = trainer(config, seed, text, args)
    for _ in range(args.steps):
        step()
    windows = held_out.unfold(0, args.context + 1, args.context).to(args.device)
    with torch.no_grad():
        return sum(model(batch).item() * len(batch) for batch in windows.split(args.batch)) / len(windows)


def loss_rows(text: Tensor, held_out: Tensor, args: argparse.Namespace) -> Iterator[list[str]]:
    baseline: list[float] = []
    for name, config in VARIANTS.items():
        if config is not None and not name.startswith(args.only):
            continue
        losses = [final_loss(config, seed, text, held_out, args) for seed in range(args.seeds)]
        baseline = baseline or losses
        gaps = [loss / dense - 1 for loss, dense in zip(losses, baseline, strict=True)]
        spread = f"{min(gaps):+.2%} to {max(gaps):+.2%}"
        yield [name, *(f"{loss:.4f}" for loss in losses), f"{statistics.mean(gaps):+.2%}", spread]


def step_times(width: int, args: argparse.Namespace) -> dict[str, object]:
    text, sized = torch.randint(256, (1 << 16,)), argparse.Namespace(**vars(args) | {"width": width})
    steps = {name: trainer(VARIANTS[name], 0, text, sized)[1] for name in ("float32", "MXFP4", "NVFP4")}
    times = race(steps, seconds=0.1)
    return {"Milliseconds per step": f"Width {width}"} | {name: 1e3 * seconds for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path)
    for name, default in dict(seeds=3, steps=1000, width=128, layers=2, context=64, batch=16, lr=3e-3).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    parser.add_argument("--only", choices=["MXFP4", "NVFP4"], default="", help="default: both recipes")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    torch.set_num_threads(args.threads)
    print(machine())
    if args.text is None:
        return print_rows("training", [step_times(width, args) for width in (args.width, 4 * args.width)])
    if not args.text.is_file() or args.text.stat().st_size < 10 * (args.context + 1):
        parser.error(f"--text must be a file of at least {10 * (args.context + 1)} bytes")
    data = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).long()
    text, held_out = data.tensor_split([-(len(data) // 10)])
    seeds = [f"seed {seed}" for seed in range(args.seeds)]
    header = ["Validation loss, nats a byte", *seeds, "mean over float32", "range over seeds"]
    print_table(header, loss_rows(text, held_out, args))


if __name__ == "__main__":
    main()
