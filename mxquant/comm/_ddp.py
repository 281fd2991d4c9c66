"""A communication hook for DistributedDataParallel.

DDP compares a hook's annotations with real types, so they must not be postponed in this file.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mxquant._pickling import picklable
from mxquant.comm._codecs import CastCodec, Codec, check_codec, saturate
from mxquant.comm._exchange import Exchange, pad
from mxquant.formats import check_choice, check_dense


def register_ddp_hook(
    ddp_model: DistributedDataParallel, codec: Codec, error_feedback: bool | None = None
) -> "HookState":
    """Make `ddp_model` average its gradients through `codec`, overlapped with the backward pass.

    No block mixes two parameters, so DDP's buckets do not affect the result. Sparse gradients are averaged unquantized.
    Under `join()` the hook divides by the whole group's size, as torch's `allreduce_hook` does. A copy of the model, by
    `copy.deepcopy` or `torch.load`, needs the hook registered again.

    With error feedback, each step is about 1.4 times noisier. A residual is dropped when its norm exceeds the new,
    nonzero gradient's times the square root of the number of ranks, as after a spike, and all are dropped after a
    non-finite gradient. A rank that has joined still sends its residuals. A run that resumes on as many ranks repeats
    the original to the bit, unless the codec is stochastic.

    Args:
        ddp_model: a model that has no communication hook yet.
        codec: how gradients are encoded for the transfer; the same on all ranks.
        error_feedback: whether to add each gradient's rounding error to the next gradient. That makes the sum over many
            steps more exact and each step less so, and costs a float32 copy of the parameters. By default it is off,
            unless `load_state_dict` is given the residuals of a run that had it on.

    Returns:
        The hook's state. To checkpoint the error feedback, save its `state_dict()` on every rank.

    Raises:
        TypeError: `ddp_model` or `codec` has another type, or a parameter is not float32, bfloat16 or float16.
        ValueError: `error_feedback` is not a bool or None.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        raise TypeError(f"ddp_model must be a DistributedDataParallel, not {type(ddp_model).__name__}")
    check_codec(codec)
    check_choice("error_feedback", error_feedback, (False, True, None))
    state = HookState(ddp_model, codec, error_feedback)
    ddp_model.register_comm_hook(state, quantized_all_reduce_hook)
    return state


@picklable
class HookState:
    """One rank's residuals. They belong to parameters, not to buckets, which DDP rebuilds."""

    def __init__(self, ddp_model: DistributedDataParallel, codec: Codec, error_feedback: bool | None) -> None:
        self._codec, self._error_feedback = codec, error_feedback
        # DDP on the default group can be pickled or deep-copied, hook state included, but a group itself cannot.
        self._subgroup = None if ddp_model.process_group is dist.group.WORLD else ddp_model.process_group
        self._names: dict[Tensor, str] = {}
        for name, parameter in ddp_model.module.named_parameters():
            if parameter.requires_grad and name not in ddp_model.parameters_to_ignore:
                check_dense(f"parameter {name}", parameter)
                self._names[parameter] = name
        self._residuals = self._zeros() if error_feedback else {}
        # Whether each bucket of the latest step came out finite, by index.
        self._finite: dict[int, Tensor] = {}

    def _zeros(self) -> dict[str, Tensor]:
        return {name: torch.zeros(p.numel(), dtype=torch.float32, device=p.device) for p, name in self._names.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of this rank's residuals: flat float32 tensors under the parameters' names."""
        self._end_step()
        return {name: residual.clone() for name, residual in self._residuals.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned on this rank. Nothing changes if it does not fit.

        Args:
            state_dict: flat tensors under the parameters' names.

        Raises:
            TypeError: a value is not a dense float tensor.
            ValueError: the names or shapes are not those of this model and `error_feedback` setting.
        """
        residuals = self._residuals
        if self._error_feedback is None:
            residuals = self._zeros() if state_dict else {}
        missing, unexpected = residuals.keys() - state_dict.keys(), state_dict.keys() - residuals.keys()
        if missing or unexpected:
            raise ValueError(
                "the state is not that of this model and error_feedback setting: "
                f"missing {sorted(missing)}, unexpected {sorted(unexpected)}"
            )
        for name, residual in residuals.items():
            check_dense(f"the residual of {name}", state_dict[name])
            if state_dict[name].shape != residual.shape:
                raise ValueError(
                    f"the residual of {name} has shape {tuple(state_dict[name].shape)}, not {tuple(residual.shape)}"
                )
        self._finite, self._residuals = {}, residuals
        for name, residual in self._residuals.items():
            residual.copy_(state_dict[name].detach())

    def _end_step(self) -> None:
        """Reset the residuals after a non-finite step. GradScaler skips it, and its finite parts may be huge too."""
        flags, self._finite = list(self._finite.values()), {}
        if not flags:
            return
        failed = ~torch.stack([flag.to(flags[0].device) for flag in flags]).all()
        if not failed.is_cpu or failed:  # Reading the flag would stall a GPU.
            for residual in self._residuals.values():
                residual.masked_fill_(failed.to(residual.device), 0)

    def _reduce(self, exchange: Exchange, index: int, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        if index in self._finite:
            self._end_step()
        inputs = gradients = [gradient.view(-1) for gradient in gradients]
        residuals = [self._residuals[self._names[parameter]] for parameter in parameters if self._residuals]
        if residuals:
            inputs = [_with_feedback(*pair, exchange.size) for pair in zip(gradients, residuals, strict=True)]
        # Row r holds rank r's shard of each gradient. So no block mixes two gradients, and no result depends on how
        # the buckets are laid out: a resumed run, whose first step has other buckets, repeats the original exactly.
        ranks = exchange.size
        shards = [pad(x, ranks * exchange.row_dim).unflatten(0, (ranks, -1)) for x in inputs]
        widths = [shard.shape[1] for shard in shards]
        values = torch.cat(shards, 1)
        if isinstance(codec := self._codec, CastCodec):
            # A cast would saturate. GradScaler must see the overflow, or it keeps raising its scale.
            overflows = values.abs().float() * (codec.loss_scale or 1) > torch.finfo(codec.dtype).max
            values.masked_fill_(overflows, torch.inf)
        errors = torch.empty_like(values) if residuals else None
        exchange.all_reduce(
            values.split(exchange.shard_size, 1), True, () if errors is None else errors.split(exchange.shard_size, 1)
        )
        if errors is not None:
            self._finite[index] = values.sum().isfinite()
            _copy_shards(errors, widths, residuals)
        dtype = gradients[0].dtype
        _copy_shards(values if values.dtype == dtype else saturate(values, dtype, values), widths, gradients)


def _with_feedback(gradient: Tensor, residual: Tensor, ranks: int) -> Tensor:
    """gradient + residual, unless the residual comes from a spike and would swamp the gradient."""
    size = torch.linalg.vector_norm(gradient, dtype=torch.float32)
    # A rank's residual holds the rounding error of the sum over all ranks, so it normally grows with sqrt(ranks).
    return torch.where((residual.norm() > size * ranks**0.5) & (size > 0), 0, residual).add_(gradient)


def _copy_shards(shards: Tensor, widths: list[int], outputs: list[Tensor]) -> None:
    """Copy each run of columns to its flat output, without the padding."""
    for shard, out in zip(shards.split(widths, 1), outputs, strict=True):
        if shard.numel() == len(out):
            out.view(shard.shape).copy_(shard)
        else:
            out.copy_(shard.flatten()[: len(out)])


@picklable
def quantized_all_reduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Start to average one bucket, and return a future of its buffer."""
    buffer = bucket.buffer()
    group: Any = dist.group.WORLD if state._subgroup is None else state._subgroup
    if buffer.is_sparse:
        # Sparse gradients have no blocks, and are small already.
        work: Any = dist.all_reduce(buffer.div_(dist.get_world_size(group)), group=group, async_op=True)
        future = work.get_future()
    else:
        exchange = Exchange(state._codec, group, buffer.device)
        job = partial(state._reduce, exchange, bucket.index(), bucket.parameters(), bucket.gradients())
        sizes = [buffer.numel()] * exchange.size
        work = exchange.run("DDP's hook", job, [buffer], sizes, sizes, async_op=True)
        future = work._plain_future()
    return future.then(lambda done: done.value()[0])
