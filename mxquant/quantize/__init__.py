"""Quantizing a model in place: `choosing` picks its weights, `casting` packs them, and `swapping` installs them."""

from mxquant.quantize.choosing import FilterFn, Plan, Target, has_packable_dtypes, plan
from mxquant.quantize.summary import Summary, model_bytes
from mxquant.quantize.swapping import dequantize_, quantize_

__all__ = [
    "FilterFn",
    "Plan",
    "Summary",
    "Target",
    "dequantize_",
    "has_packable_dtypes",
    "model_bytes",
    "plan",
    "quantize_",
]
