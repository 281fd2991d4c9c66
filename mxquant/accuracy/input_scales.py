"""Fixed tensor scales for NVFP4 activations, from the largest inputs that each layer meets in calibration.

Without one, a layer takes the scale from each input as a whole, so a token's result depends on the rest of its batch.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mxquant import ops
from mxquant._layers import kernel_positions
from mxquant.accuracy.batches import Batch, evaluating_unchanged
from mxquant.accuracy.interception import Product, ProductInterceptor
from mxquant.accuracy.isolation import ModelState
from mxquant.formats import Format
from mxquant.quantize import Target
from mxquant.quantize.siblings import sibling_groups
from mxquant.tensor import MXTensor

# Inputs up to this many times larger than any in calibration are not clipped. The e4m3 block scales span 15 binades,
# so the room costs precision only in blocks that are thousands of times smaller than the largest.
_HEADROOM = 2


def lacks_input_scale(weight: Tensor) -> bool:
    """Whether this weight rounds its inputs under a tensor scale that is not fixed yet."""
    activations = weight.activations if isinstance(weight, MXTensor) else None
    return activations is not None and activations.scale_type == "e4m3" and activations.fixed_scale is None


def fix_input_scales(dense: nn.Module, pairs: Sequence[tuple[Target, MXTensor]], batches: Sequence[Batch]) -> None:
    """Give a fixed input scale to each packed weight that lacks one and that a batch reaches, in place.

    `pairs` holds weights of the dense model, and what they became. Layers that servers fuse get the same scale, and so
    do the experts of a stack. A scale is a power of two, so that the reciprocal which servers store is exact.
    """
    pairs = [(target, weight) for target, weight in pairs if lacks_input_scale(weight)]
    if not pairs:
        return
    formats = {target.fqn: weight.activations for target, weight in pairs if weight.activations}
    scales = _largest_scales(dense, [target for target, _ in pairs], formats, batches)
    weights = {target.fqn: weight for target, weight in pairs}
    for siblings in sibling_groups(weights, dense):
        if largest := max(scales.get(fqn, 0.0) for fqn in siblings):
            fixed = 2.0 ** math.ceil(math.log2(largest * _HEADROOM))
            for fqn in siblings:
                weights[fqn]._set_activations(dataclasses.replace(formats[fqn], fixed_scale=fixed))


def _largest_scales(
    dense: nn.Module, targets: list[Target], formats: dict[str, Format], batches: Sequence[Batch]
) -> dict[str, float]:
    """The largest tensor scale that each target would give an input. One that met only zeros has no entry."""
    scales: dict[str, float] = {}

    def observe(product: Product) -> Tensor:
        fqn, positions = product.target.fqn, kernel_positions(product.target.module)
        for _, x in product.inputs():
            if x.numel() and (rows := batch.rows(x)).any():
                scale = ops.cast(rows.unflatten(-1, (positions, -1)), formats[fqn]).tensor_scale
                scales[fqn] = max(scales.get(fqn, 0.0), float(torch.as_tensor(scale)))
        return product.dense()

    with evaluating_unchanged(dense):
        for batch in tqdm(batches, desc="Measuring inputs", unit="batch", leave=False, disable=None):
            with ProductInterceptor(targets, observe), ModelState(dense).restoring():
                batch.run(dense)
    return scales
