"""Refuses a transformers whose loading hooks differ from those that this package is written for."""

import transformers

if [int(part) for part in transformers.__version__.split(".")[:2]] < [5, 27]:
    raise ImportError(
        f"mxquant.hf needs transformers 5.27 or later, not {transformers.__version__}; "
        "install mxquant with its `hf` extra, on Python 3.11 or later"
    )
