"""Microscaling (MX) quantization for PyTorch.

Importing the package registers what stored files need: the functions that pickles call, and `torch.ops.mxquant.*` for
exported programs. The public names are imported on first use, because most need torchao, which takes seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mxquant import _pickling, ops, wire  # noqa: F401

if TYPE_CHECKING:
    from mxquant.accuracy.compare import compare as compare
    from mxquant.accuracy.distill import distill_ as distill_
    from mxquant.accuracy.gptq import gptq_ as gptq_
    from mxquant.checkpoint import load as load
    from mxquant.checkpoint import save as save
    from mxquant.choosing import choose_formats as choose_formats
    from mxquant.config import Float8Config as Float8Config
    from mxquant.config import MXConfig as MXConfig
    from mxquant.quantize import dequantize_ as dequantize_
    from mxquant.quantize import quantize_ as quantize_
    from mxquant.simulation import CustomFormat as CustomFormat
    from mxquant.simulation import fake_quantize as fake_quantize
    from mxquant.simulation import simulate as simulate
    from mxquant.tensor import MXTensor as MXTensor
    from mxquant.training import MXTrainingConfig as MXTrainingConfig
    from mxquant.training import NVFP4TrainingConfig as NVFP4TrainingConfig

# Each public name, and the module that defines it.
_HOMES = {
    "CustomFormat": "custom_format",
    "Float8Config": "config",
    "MXConfig": "config",
    "MXTensor": "tensor",
    "MXTrainingConfig": "training",
    "NVFP4TrainingConfig": "training",
    "choose_formats": "choosing",
    "compare": "accuracy.compare",
    "dequantize_": "quantize",
    "distill_": "accuracy.distill",
    "fake_quantize": "simulation",
    "gptq_": "accuracy.gptq",
    "load": "checkpoint",
    "quantize_": "quantize",
    "save": "checkpoint",
    "simulate": "simulation",
}
_SUBMODULES = ("comm", "hf", "interop", "wire")

if not TYPE_CHECKING:  # Type checkers read the imports above, and so still catch a misspelt name.
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        elif name in _SUBMODULES:
            value = importlib.import_module(f"{__name__}.{name}")
        elif name == "__version__":
            value = _version()
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value


__version__: str


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version(__name__)
    except metadata.PackageNotFoundError:
        return "0+source"
