"""transformers' `distributed_config`. It shards each weight as if it were dense, so `hf.load` shards after loading."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from mxquant.hf.folder.names import set_tensor
from mxquant.quantize import Target


def local_part(weight: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    return weight.to_local() if hasattr(weight, "to_local") else weight


def _refuse_tensor_parallelism(config: DistributedConfig) -> None:
    if config.tp_size > 1 or config.ep_size > 1:
        raise ValueError(
            f"mxquant cannot split packed weights by tp_size={config.tp_size}, ep_size={config.ep_size}; use fsdp_size "
            "or pp_size, or load a dense model with from_pretrained"
        )


def take_over_sharding(options: dict[str, Any]) -> Callable[[Any], Any]:
    """Take FSDP out of `from_pretrained`'s options, and return the function that shards the loaded model instead."""
    config = options.get("distributed_config") or {key: options.get(key) for key in ("tp_plan", "tp_size")}
    config = DistributedConfig.from_dict(config) if isinstance(config, dict) else config
    _refuse_tensor_parallelism(config)
    if config.dp_size == 1:
        return lambda model: model
    config, _, meshes = PreTrainedModel.prepare_distribute_model(config)
    del options["distributed_config"]
    return functools.partial(_shard, config=config, meshes=meshes)


def _shard(model: Any, config: DistributedConfig, meshes: Any) -> None:
    """transformers' plan for FSDP expects weights that are tied only after they are sharded."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    declared = model.all_tied_weights_keys.items()
    ties = {name: source for name, source in declared if name in weights and weights[name] is weights.get(source)}
    for name in ties:
        set_tensor(model, name, nn.Parameter(weights[name].detach(), weights[name].requires_grad))
    model.maybe_distribute_model(model, config, meshes)
    for name, source in ties.items():
        set_tensor(model, name, model.get_parameter(source))


def check_shardable(model: Any, targets: Iterable[Target], is_packed: bool) -> None:
    """Raise unless each rank can pack its own part of the weights, which is all that `from_pretrained` gives it."""
    config = getattr(model.config, "distributed_config", None)
    if not isinstance(config, DistributedConfig) or config.tp_size * config.dp_size == 1:
        return
    _refuse_tensor_parallelism(config)
    spanning = [t.fqn for t in targets if t.axis == 0 or t.config.weight_format.scale_type in ("e4m3", "tensor")]
    if is_packed or spanning:
        cause = "a packed checkpoint" if is_packed else f"{spanning[0]}, whose scales would span the ranks"
        raise ValueError(f"from_pretrained cannot shard {cause}; mxquant.hf.load can, with the same distributed_config")
