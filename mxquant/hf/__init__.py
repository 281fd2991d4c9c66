"""transformers models: quantize them as they load, open packed checkpoints, and save for other tools.

Importing this also lets `from_pretrained` open mxquant's own folders, and take a format's name, a config or a recipe as
its `quantization_config`.
"""

from mxquant import _torchao  # noqa: F401  (before transformers imports torchao, with all its warnings)
from mxquant.hf import supported_versions  # noqa: F401
from mxquant.hf.fusing import fuse_
from mxquant.hf.fusing.packed_cache import MXCache
from mxquant.hf.models import patches  # noqa: F401
from mxquant.hf.models.loading import load
from mxquant.hf.models.saving import save
from mxquant.hf.workflow import quantize

__all__ = ["MXCache", "fuse_", "load", "quantize", "save"]
