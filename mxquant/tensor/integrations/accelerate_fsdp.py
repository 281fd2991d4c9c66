"""accelerate's FSDP2 with `cpu_ram_efficient_loading`, which is its launcher's default.

accelerate shards an empty model, and then broadcasts each weight from rank 0 into a dense buffer. The receiving ranks
touch no MXTensor on the way, so no op can help. Its function is wrapped instead, to leave the packed weights to us.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from mxquant.tensor.mxtensor import MXTensor


def wrap_loader() -> None:
    """Wrap accelerate's loader if it has been imported. This is called when FSDP shards a packed weight."""
    utils: Any = sys.modules.get("accelerate.utils.fsdp_utils")
    loader = getattr(utils, "fsdp2_load_full_state_dict", None)
    if loader is not None and getattr(loader, "func", None) is not _load_full_state_dict:
        utils.fsdp2_load_full_state_dict = functools.partial(_load_full_state_dict, loader)


def _load_full_state_dict(
    original: Callable[..., Any], accelerator: Any, model: nn.Module, full_sd: dict[str, Tensor], **options: Any
) -> Any:
    packed = {}
    for name, empty in model.state_dict().items():
        if isinstance(empty.to_local() if hasattr(empty, "to_local") else empty, MXTensor):
            weight = full_sd[name] if accelerator.is_main_process else None
            packed[name] = _from_rank_0(weight, empty, accelerator.device)
            if options.get("cpu_offload") and hasattr(empty, "to_local"):
                packed[name] = packed[name].cpu()

    def hide_packed(module: nn.Module, state: dict[str, Tensor], *args: Any) -> None:
        for name in packed:
            del state[name]

    # accelerate sends what `state_dict` lists, and then loads all of it strictly.
    with (
        model.register_state_dict_post_hook(hide_packed),
        model.register_load_state_dict_pre_hook(lambda module, state, *args: state.update(packed)),
    ):
        return original(accelerator, model, full_sd, **options)


def _from_rank_0(weight: Tensor | None, empty: Any, device: Any) -> Tensor:
    """This rank's shard of rank 0's `weight`, cut as `empty` is; or all of it, if FSDP ignores that weight."""
    from torch.distributed.tensor import distribute_tensor  # It takes long to import, and FSDP has done so by now.

    shared: list[Any] = [None if weight is None else weight.to("cpu", empty.dtype, copy=True).contiguous()]
    dist.broadcast_object_list(shared, src=0)
    whole = shared[0].to(device)
    if not hasattr(empty, "to_local"):
        return whole
    return distribute_tensor(whole, empty.device_mesh, empty.placements, src_data_rank=None)
