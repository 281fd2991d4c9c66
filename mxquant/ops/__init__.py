"""`torch.ops.mxquant.*`, and plain functions that call them. Each op checks, chooses a backend and launches."""

from mxquant.ops import gradients
from mxquant.ops.casts import cast, dequantize, dequantize_into, fake_quantize, unrotated
from mxquant.ops.experts import grouped
from mxquant.ops.layers import Layer
from mxquant.ops.products import linear, matmul
from mxquant.ops.registry import define
from mxquant.ops.seeds import draw_seed
