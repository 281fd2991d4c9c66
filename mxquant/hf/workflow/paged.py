"""Loading a dense model with its weights in a page file, so that it need not fit in memory."""

from typing import Any

from torch import Tensor

from mxquant.accuracy.paging import PageFile
from mxquant.config import MXConfig
from mxquant.hf.folder.location import Location
from mxquant.hf.models.loading import load_through
from mxquant.hf.models.packing import Packer


class _Pager(Packer):
    """Moves each weight to the file as it is read, where a Packer would cast it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._file = PageFile(len(self.expected), sum(4 * target.weight.numel() for target in self.expected.values()))

    def pack(self, name: str, tensor: Tensor) -> Tensor:
        target = self.expected.pop(name, None)
        fits = target is not None and tensor.shape == target.weight.shape and tensor.numel()
        return self._file.store(tensor) if fits else tensor


def load_paged(location: Location, **kwargs: Any) -> Any:
    """`hf.load` for a dense checkpoint. The accuracy tools then keep only a few of its weights in memory."""
    model = load_through(_Pager, location, MXConfig(), lambda *_: True, **kwargs)
    model.hf_quantizer.remove_quantization_config(model)
    return model
