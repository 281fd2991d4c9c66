"""Print the manual's tables of CPU speed and memory, except those of decoding.py.

    python benchmarks/run.py --text wikitext2-valid.txt

Each script runs in a process of its own. See docs/performance.md for what they need.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from _timing import machine

HERE = Path(__file__).resolve().parent
# Each page's scripts, with their arguments.
SCRIPTS = {
    "performance.md": ["cast.py", "linear.py", "models.py", "scaling.py"],
    "api.md": ["memory.py"],
    "checkpoints.md": ["loading.py"],
    "distributed.md": ["all_reduce.py"],
    "fbgemm.md": ["rowwise.py"],
    "simulation.md": ["fake_quantize.py"],
    "training.md": ["training.py --text TEXT --seeds 0", "training.py --text TEXT --seeds 0 --width 512"],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, help="a file of prose, to time training steps on")
    text, failed = parser.parse_args().text, []
    print(machine())
    for page, commands in SCRIPTS.items():
        for command in commands:
            print(f"\n# {page}: {command}", flush=True)
            script, *arguments = (text if word == "TEXT" else word for word in command.split())
            if subprocess.run([sys.executable, HERE / script, *arguments]).returncode:
                failed.append(command)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
