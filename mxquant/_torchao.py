"""What mxquant takes from torchao, imported without the start-up warnings about parts that it does not use."""

import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def _errors_only(name: str) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger(name)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _is_not_about_torchao(record: logging.LogRecord) -> bool:
    return not any(str(getattr(arg, "__module__", "")).startswith("torchao.") for arg in record.args or ())


# torch logs a deprecation for each of torchao's enums, and transformers imports more of them later.
logging.getLogger("torch.utils._pytree").addFilter(_is_not_about_torchao)
# One of torchao's docstrings has a bad escape, which Python 3.12 reports unless the installer has compiled the file.
warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, r".*torchao")

with _errors_only("torchao"), _errors_only("torch.utils._pytree"):
    from torchao.core.config import ALLOWED_AO_MODULES, AOBaseConfig
    from torchao.quantization import FqnToConfig
    from torchao.quantization.transform_module import register_quantize_module_handler
    from torchao.utils import TorchAOBaseTensor

# Where torchao's config_from_dict looks for classes by name.
ALLOWED_AO_MODULES.add("mxquant")

__all__ = ["AOBaseConfig", "FqnToConfig", "TorchAOBaseTensor", "register_quantize_module_handler"]
