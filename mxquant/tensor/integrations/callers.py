"""The only functions that get a different result from an op on an MXTensor than other callers do.

Each of them allocates, cuts or sends a weight that must stay packed, and torch offers no hook there. A test checks
that every name still exists.
"""

import inspect
import sys
import traceback

FSDP_INIT = {"torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._init_sharded_param"}
# These cut a weight into shards, and add or remove the shards' padding.
SHARDING = FSDP_INIT | {
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.reset_sharded_param",
    "torch.distributed.tensor.placement_types:Shard._shard_tensor",
    "torch.distributed.tensor.placement_types:Shard._select_split_tensor",
    "torch.distributed.tensor._collective_utils:pad_tensor",
    "torch.distributed.tensor._collective_utils:unpad_tensor",
}
# These copy a state dict to the CPU for an asynchronous checkpoint.
STAGING = {
    "torch.distributed.checkpoint._state_dict_stager:StateDictStager._offload_tensor",
    "torch.distributed._state_dict_utils:_create_cpu_state_dict",
}
# These give memory to a weight that is on the meta device.
MATERIALIZING = {
    "torch.nn.modules.module:Module.to_empty.<locals>.<lambda>",
    "torch.distributed.checkpoint.planner_helpers:_init_state_dict",
}
# These broadcast a module's parameters or buffers for DDP and DataParallel.
REPLICATING = {
    "torch.distributed.utils:_sync_params_and_buffers",
    "torch.nn.parallel.distributed:DistributedDataParallel._distributed_broadcast_coalesced",
    "torch.nn.parallel.comm:broadcast_coalesced",
}


def called_by(functions: set[str]) -> bool:
    """Whether one of `functions` is running this op, with only torch's code and this package's between the two."""
    if sys.version_info < (3, 11):  # Its frames have no qualified names.
        functions = {f"{name.partition(':')[0]}:{name.partition(':')[2].rpartition('.')[2]}" for name in functions}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if f"{module}:{getattr(frame.f_code, 'co_qualname', frame.f_code.co_name)}" in functions:
            return True
        if not module.startswith(("torch.", "mxquant.tensor", "mxquant._torch_private")):
            break
    return False
