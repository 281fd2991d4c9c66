"""Other tools' formats, as the values that they round a weight to."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import gguf
import torch


@functools.cache
def _quantize_chunk():
    """llama.cpp's own quantizer, from the folder LLAMA_CPP_LIB_PATH or from llama-cpp-python."""
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
    function = ctypes.CDLL(str(Path(folder, "libggml-base.so"))).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return function


def by_ggml(name, weight, importance=None):
    """The values, and the bits that each takes. `importance` is the mean square of each input."""
    kind, weight = gguf.GGMLQuantizationType[name], weight.detach().float().contiguous()
    size, width = gguf.GGML_QUANT_SIZES[kind]
    if weight.shape[1] % size:
        raise ValueError(f"{name} needs a multiple of {size} inputs, not {weight.shape[1]}")
    data = torch.empty(len(weight), weight.shape[1] // size * width, dtype=torch.uint8)
    address = None if importance is None else importance.data_ptr()
    _quantize_chunk()(kind, weight.data_ptr(), data.data_ptr(), 0, *weight.shape, address)
    return torch.from_numpy(gguf.dequantize(data.numpy(), kind)), 8 * width / size


def by_torchao(weight):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32).dequantize(weight.dtype), 4.25


def by_nf4(weight):
    """bitsandbytes' format as torchao has it: blocks of 64, with 8-bit scales in groups of 64."""
    from torchao.quantization import to_nf4

    return to_nf4(weight, 64, 64).get_original_weight(), 4.133


@torch.no_grad()
def importance_matrix(model, batches):
    """What llama-imatrix collects: for each linear layer's weight, by name, the mean square of each input."""
    sums, count = {}, sum(batch["input_ids"].numel() for batch in batches)

    def add(name, module, args):
        sums[name] = sums.get(name, 0) + args[0].flatten(0, -2).float().square().sum(0) / count

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    hooks = [
        layer.register_forward_pre_hook(functools.partial(add, f"{name}.weight")) for name, layer in layers.items()
    ]
    for batch in batches:
        model.get_decoder()(**batch)
    for hook in hooks:
        hook.remove()
    return sums
