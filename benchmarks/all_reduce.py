"""An all-reduce between two ranks on a slow link: python benchmarks/all_reduce.py

The link is a veth pair between two network namespaces, shaped by `tc tbf`. They have no names and end with the ranks,
so the machine's own network is never touched. Needs Linux, iproute2, and root or unprivileged user namespaces.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def connect(args: argparse.Namespace) -> subprocess.Popen[bytes] | None:
    """Bring up this rank's end of the link. Rank 0 starts rank 1 in a second namespace, and returns its process."""
    other = None
    if args.rank == 0:
        command = ["unshare", "--net", sys.executable, *sys.argv, "--rank=1"]
        other = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert other.stdin and other.stdout
        other.stdout.readline()  # Its namespace exists.
        shell(f"ip link add wire0 type veth peer name wire1 netns {other.pid}")
        other.stdin.close()
    else:
        print(flush=True)
        sys.stdin.read()  # The link exists.
    link = os.environ["GLOO_SOCKET_IFNAME"] = f"wire{args.rank}"
    shell(f"ip address add 10.0.0.{args.rank + 1}/24 dev {link}")
    shell(f"ip link set {link} up")
    shell("ip link set lo up")
    shell(f"tc qdisc add dev {link} root tbf rate {args.rate} burst 256kb latency 50ms")
    return other


def measure(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist
    from _timing import machine, print_table

    from mxquant import comm

    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", f"file://{args.folder}/store", rank=args.rank, world_size=2)
    torch.manual_seed(args.rank)
    original = torch.randn(int(args.megabytes * 2**20) // 4)
    x, half, exact = original.clone(), original.half(), original.clone()
    dist.all_reduce(exact)

    def float16() -> None:
        dist.all_reduce(half.copy_(x))
        x.copy_(half)

    contenders: dict[str, Callable[[], object]] = {
        "torch, float32": lambda: dist.all_reduce(x),
        "torch, cast to float16": float16,
        "Int8Codec()": lambda: comm.all_reduce(x, codec=comm.Int8Codec()),
        'MXCodec("fp8_e4m3")': lambda: comm.all_reduce(x, codec=comm.MXCodec("fp8_e4m3")),
        "MXCodec()": lambda: comm.all_reduce(x, codec=comm.MXCodec()),
        "MXCodec(stochastic_casting=True)": lambda: comm.all_reduce(x, codec=comm.MXCodec(stochastic_casting=True)),
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    errors = {}
    for _ in range(args.rounds + 1):
        for name, run in contenders.items():
            x.copy_(original)
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            samples[name].append(time.perf_counter() - start)
            errors[name] = float(x.sub_(exact).norm() / exact.norm())
    dist.destroy_process_group()
    if args.rank == 0:
        times = {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
        print(f"{args.megabytes:g} MiB at {args.rate}; for each rank: {machine()}")
        rows = (
            [name, seconds * 1e3, times["torch, float32"] / seconds, errors[name]] for name, seconds in times.items()
        )
        print_table(["All-reduce", "ms", "Speed-up over float32", "Relative error"], rows, "all_reduce")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=64)
    parser.add_argument("--rate", default="1gbit", help="as tc writes it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is None:
        with tempfile.TemporaryDirectory() as folder:
            unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
            return subprocess.call([*unshare, sys.executable, *sys.argv, f"--folder={folder}", "--rank=0"])
    other = connect(args)
    try:
        measure(args)
    except BaseException:
        if other:
            other.kill()
        raise
    return other.wait() if other else 0


if __name__ == "__main__":
    sys.exit(main())
