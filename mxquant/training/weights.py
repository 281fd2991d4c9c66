"""What a model gets when it reads `layer.weight` in quantization-aware training.

While the model runs, that is a `RoundedWeight`, so the weight is rounded whichever module uses it, and for whatever op.
At other times it is the dense parameter itself, which optimizers, checkpoints and FSDP expect.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from mxquant._torch_private import keep_eager_calls_eager, no_subclass_functions, tree_leaves, tree_map_only, version_of
from mxquant.tensor.mxtensor import to_dense

# The weights that the innermost running method has rounded, each with its version; None if the model is not running.
# Without this cache, a loop over experts would round the whole stack, and keep it for backward, once for each expert.
_Cache = dict[tuple[Any, ...], tuple[Tensor, int | None]]
_cache: contextvars.ContextVar[_Cache | None] = contextvars.ContextVar("rounded_weights", default=None)
_tracker = ModuleTracker()


def is_model_running() -> bool:
    # Activation checkpointing can repeat any function of the model during the backward pass, with gradients enabled.
    return torch.compiler.is_compiling() or _cache.get() is not None or (_tracker.is_bw and torch.is_grad_enabled())


def model_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """Overrides of a module class's methods, within which the model counts as running.

    A method that is given a tensor, such as `encode(x)`, runs the model. One such as `tie_weights()` does not.
    """

    def override(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name))
        def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if name in ("__call__", "forward") or any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
                return _run_model(getattr(cls, name), self, *args, **kwargs)
            return getattr(cls, name)(self, *args, **kwargs)

        return method

    own = [name for name in dir(cls) if not hasattr(nn.Module, name) and not name.startswith("__")]
    methods = [name for name in own if inspect.isfunction(inspect.getattr_static(cls, name))]
    return {name: override(name) for name in ("__call__", "forward", *methods)}


def _run_model(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the model, which then reads rounded weights."""
    cache: _Cache = {}
    token = None if torch.compiler.is_compiling() else _cache.set(cache)
    try:
        result = method(*args, **kwargs)
    finally:
        if token is not None:
            _cache.reset(token)
    if any(_version(rounded) != version for rounded, version in cache.values()):
        raise RuntimeError(
            "the model wrote to a view of a weight in quantization-aware training, which changes only a rounded copy; "
            "write to the weight itself, as in weight[index] = value, or leave that layer out with filter_fn"
        )
    return result


@contextlib.contextmanager
def dense_weights() -> Iterator[None]:
    """Within the block, layers give their dense parameters even though the model is running."""
    token = _cache.set(None)
    try:
        yield
    finally:
        _cache.reset(token)


def _version(t: Tensor) -> int | None:
    return None if t.is_inference() else version_of(t)


class RoundedWeight(Tensor):
    """A weight whose rounded values are computed when an op reads them. Writes and metadata go to the dense weight."""

    dense: Tensor
    layer: Any
    weight_name: str

    @staticmethod
    def of(layer: Any, name: str, dense: Tensor) -> "RoundedWeight":
        weight: Any = dense.as_subclass(RoundedWeight)
        weight.dense, weight.layer, weight.weight_name = dense, layer, name
        return weight

    def rounded(self) -> Tensor:
        cache = None if torch.compiler.is_compiling() else _cache.get()
        if cache is None:
            return self.layer.rounded_weight(self.weight_name, self.dense)
        key = self.layer, self.weight_name, torch.is_grad_enabled(), self.dense.requires_grad
        if key not in cache:
            rounded = self.layer.rounded_weight(self.weight_name, self.dense)
            cache[key] = rounded, _version(rounded)
        return cache[key][0]

    def merged_with(self, new: Tensor) -> Tensor:
        """The dense values for an assignment of `new`, which in `w.data = f(w)` was computed from the rounded ones.

        Values that it leaves equal to those keep their dense precision. So do the others if they are clearly nearer
        to the rounded values than to the dense ones, as after a step of SGD or of an EMA: they get only the change.
        """
        if (new.shape, new.device) != (self.dense.shape, self.dense.device):
            return new
        with torch.no_grad():
            change, dense = new - to_dense(self.rounded()), self.dense.to(new.dtype)
            is_step = change.float().norm() < 0.9 * (new - dense).where(change != 0, 0).float().norm()
            return torch.where(is_step | (change == 0), dense + change.to(new.dtype), new)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind(func)
        if kind == "alias":  # Dynamo cannot make a subclass of `data` itself, only of a view.
            return cls.of(args[0].layer, args[0].weight_name, func(args[0].dense)[...])
        if kind == "metadata":
            with no_subclass_functions():
                return func(*args, **kwargs)
        # The functions of `nn.init` pass their tensor by keyword.
        target = (args[0] if args else kwargs.get("tensor")) if kind in ("write", "assign") else kwargs.get("out")
        if any(isinstance(t, cls) for t in tree_leaves(target)):
            if kind == "assign" and type(args[1]) is Tensor:
                args = args[0], args[0].merged_with(args[1]), *args[2:]
            if not torch.compiler.is_compiling() and (cache := _cache.get()):
                cache.clear()
        elif kind == "export":  # Without gradients the rounded weight is packed, and so could not reach NumPy.
            args, kwargs = tree_map_only(cls, lambda weight: to_dense(weight.rounded()), (args, kwargs))
        elif kind == "read" or (kind == "move" and not any(map(_is_meta_device, args))):
            args, kwargs = tree_map_only(cls, cls.rounded, (args, kwargs))
        args, kwargs = tree_map_only(cls, lambda weight: weight.dense, (args, kwargs))
        return func(*args, **kwargs)


keep_eager_calls_eager(RoundedWeight.__torch_function__)  # A compiled one would bypass the cache.


def _is_meta_device(arg: Any) -> bool:
    """accelerate offloads a weight by `weight.to("meta")`, and keeps the result as the parameter."""
    return isinstance(arg, str | torch.device) and torch.device(arg).type == "meta"


_KINDS = {
    **dict.fromkeys(("detach", "data.__get__"), "alias"),
    **dict.fromkeys(("copy_", "data.__set__"), "assign"),
    **dict.fromkeys(("T.__get__", "mT.__get__", "H.__get__", "mH.__get__", "real.__get__"), "read"),
    **dict.fromkeys(("size", "dim", "numel", "__len__", "stride", "storage_offset", "element_size"), "metadata"),
    **dict.fromkeys(("data_ptr", "untyped_storage"), "metadata"),
    **dict.fromkeys(("grad.__get__", "requires_grad.__get__", "is_leaf.__get__", "grad_dtype.__get__"), "parameter"),
    **dict.fromkeys(("grad", "backward", "register_hook", "register_post_accumulate_grad_hook"), "parameter"),
    **dict.fromkeys(("cpu", "numpy", "tolist", "__array__", "__repr__"), "export"),
    "__setitem__": "write",
    "to": "move",
}


@torch.compiler.assume_constant_result
def _kind(func: Any) -> str:
    """What a torch function, or a tensor's method or attribute, does with the tensor."""
    name = func.__name__
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return _KINDS.get(f"{attribute}.{name}", "metadata" if name == "__get__" else "write")
    if name.startswith(("is_", "_is_")):
        return "metadata"
    return _KINDS.get(name, "write" if name.endswith("_") and not name.endswith("__") else "read")
