"""MXTensor. `mxtensor` defines the class, and importing each of the other modules registers its share of the ops."""

from mxquant import _listeners
from mxquant.tensor import attention, calls, convolution, copies, fallback, frozen, products, views, writes  # noqa: F401
from mxquant.tensor.decoded import DecodedView
from mxquant.tensor.dispatch import packed_only
from mxquant.tensor.integrations import offloading, sharding, torchscript  # noqa: F401
from mxquant.tensor.labels import Label
from mxquant.tensor.mxtensor import MXTensor, cast, from_fields, tie_key, wrap

_listeners.watch_peft(MXTensor)

__all__ = ["DecodedView", "Label", "MXTensor", "cast", "from_fields", "packed_only", "tie_key", "wrap"]
