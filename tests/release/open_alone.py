"""Opens pickles as a user's script does, after `import mxquant` alone:  open_alone.py SCRATCH FILE...

Each file is opened in a fork of its own, so that none gains from the modules of mxquant that another has imported.
Only other libraries are imported beforehand, since they take seconds. It prints the name of each file that opens.
"""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import torch

import mxquant  # noqa: F401


def open_and_save(file, scratch):
    value = torch.load(file, weights_only=False)
    torch.save(value, scratch / file.name)
    if file.name.startswith("hf_"):
        value.save_pretrained(scratch / file.stem)


def main(scratch, *files):
    gc.disable()  # A collection in a fork would copy the whole heap.
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    importlib.import_module("torchao")
    for file in files:
        if file.name.startswith(("hf_", "fuse_")):
            importlib.import_module("transformers.models.llama.modeling_llama")
        if os.fork() == 0:
            try:
                open_and_save(file, scratch)
                print(file.stem, flush=True)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
