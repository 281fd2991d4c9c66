"""Every private name of torch that mxquant uses, so that a torch upgrade has one file to review.

If a name is gone, a shortcut gets a fallback that sends the call the slower way, and anything else raises a clear
error at its first use. Handlers for torch's private ops need no entry: they are registered by the op's name.
"""

import contextlib
import functools
import operator
import pkgutil
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def _find(path: str, fallback: Any = None) -> Any:
    def missing(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"mxquant needs {path}, which torch {torch.__version__} lacks; upgrade mxquant")

    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (ImportError, AttributeError):
        return fallback or missing


def _always_true(*args: Any) -> bool:
    return True


extension_file = _find("_C").__file__
make_wrapper_subclass = _find("Tensor._make_wrapper_subclass")
no_torch_function = _find("_C.DisableTorchFunction")
no_subclass_functions = _find("_C.DisableTorchFunctionSubclass")
is_view = _find("Tensor._is_view")
no_autocast = _find("_C._DisableAutocast")
tree_leaves = _find("utils._pytree.tree_leaves")
tree_map_only = _find("utils._pytree.tree_map_only")
grouped_mm = _find("_grouped_mm")
scaled_mm = _find("_scaled_mm")
convolution = _find("_convolution")
wait_tensor = _find("ops._c10d_functional.wait_tensor")
unsafe_view = _find("ops.aten._unsafe_view.default", Tensor.view)
any_autocast_enabled = _find("_C._is_any_autocast_enabled", _always_true)
# The call that Triton's and Inductor's launches make; the public one builds a Stream object each time.
raw_cuda_stream = _find("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
mkldnn_supports = {
    torch.bfloat16: _find("ops.mkldnn._is_mkldnn_bf16_supported", bool),
    torch.float16: _find("ops.mkldnn._is_mkldnn_fp16_supported", bool),
}

_in_dispatch_mode = _find("utils._python_dispatch.is_in_torch_dispatch_mode", _always_true)
_in_function_mode = _find("_C._is_torch_function_mode_enabled", _always_true)
_is_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_profiling = _find("autograd._profiler_enabled", _always_true)
_in_functorch = _find("_C._are_functorch_transforms_active", _always_true)
_is_subclass_like = _find("_C._dispatch_isTensorSubclassLike", _always_true)
_is_zero_tensor = _find("Tensor._is_zerotensor", _always_true)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is active."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or _in_functorch()


def can_bypass_dispatcher() -> bool:
    """Whether an eager call may launch a kernel itself: no mode, profiler, tracer or transform needs the op."""
    return not (_in_dispatch_mode() or _profiling() or _is_tracing() or is_transformed())


def is_plain(x: Tensor) -> bool:
    """Whether x's memory holds its values, so that a kernel can use its `data_ptr()`."""
    return not (_is_subclass_like(x) or x.is_neg() or _is_zero_tensor(x) or x.is_meta)


no_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)
print_options = _find("_tensor_str.PRINT_OPTS", types.SimpleNamespace(threshold=1000, edgeitems=3, linewidth=80))
_Formatter = _find("_tensor_str._Formatter", id)
_printed_values = _find("_tensor_str.get_summarized_data", Tensor.detach)
_values_text = _find("_tensor_str._tensor_str_with_formatter", lambda *args: "...")


def format_values(values: Tensor, indent: int, abbreviate: bool) -> str:
    """The bracketed values of a dense tensor's repr. The caller, not the tensor's size, decides on abbreviating."""
    return _values_text(values, indent, abbreviate, _Formatter(_printed_values(values) if abbreviate else values))


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, which would put `_orig_mod.` before each name in a checkpoint."""
    return getattr(model, "_orig_mod", model)


def cpu_timeout(group: Any) -> timedelta:
    """A process group's timeout for CPU tensors, or torch's default if its backend has none."""
    try:
        backend = group._get_backend(torch.device("cpu"))
        return getattr(backend, "wrapped_pg", backend).options._timeout  # TORCH_DISTRIBUTED_DEBUG adds the wrapper.
    except AttributeError:
        return torch.distributed.constants.default_pg_timeout


def can_take_data(target: Tensor, source: Tensor) -> bool:
    """Whether torch's own kernel, and not our override of it, allows `target.data = source`."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    with no_torch_function():
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)


_share_storage = _find("_functionalize_unsafe_set")
_functional_mode = functools.partial(_find("_C._get_dispatch_mode"), _find("_C._TorchDispatchModeKey.FUNCTIONAL"))


def is_functionalizing() -> bool:
    """Whether AOTAutograd is tracing a graph, and turning its writes into copies."""
    return _functional_mode() is not None


def mark_as_alias(view: Tensor, base: Tensor) -> None:
    """Give two wrapper subclasses one (empty) storage, by which torch.compile finds inputs that alias each other.

    Views made inside a graph are left out: torch would rebuild such an output by `as_strided`.
    """
    if not is_functionalizing():
        _share_storage(view, base)


_FakeTensor = _find("_subclasses.FakeTensor", ())
_fake_wrappers: weakref.WeakValueDictionary[torch.UntypedStorage, Tensor] = weakref.WeakValueDictionary()


def mark_fake_aliases(wrapper: Tensor, inner: Tensor) -> None:
    """`mark_as_alias` for the fake inputs of a graph whose `inner` tensors share memory. torch 2.14 drops the mark."""
    if isinstance(inner, _FakeTensor):
        mark_as_alias(wrapper, _fake_wrappers.setdefault(inner.untyped_storage(), wrapper))


_has_data_mutation = _find("_functionalize_has_data_mutation")
_UnsupportedOperator = _find("_subclasses.fake_tensor.UnsupportedOperatorException")


def run_eagerly_if_written(inner: Tensor, op: Any) -> None:
    """If the graph being functionalized wrote to `inner`, make torch.compile run it eagerly, and report `op`."""
    if _has_data_mutation(inner.elem):  # type: ignore[attr-defined]
        raise _UnsupportedOperator(op)


def keep_eager_calls_eager(*hooks: Any) -> None:
    """Stop dynamo from compiling a tensor subclass's hooks as frames of their own, as it would after a graph break.

    It still inlines `__torch_function__` into a graph. Unlike `torch.compiler.disable`, this costs nothing per call.
    """
    skip = _find("_dynamo.types.FrameAction.SKIP")
    strategy = _find("_dynamo.types.FrameExecStrategy")(skip, skip)  # for the frame, and for all that it calls
    for hook in hooks:
        _find("_dynamo.eval_frame.set_code_exec_strategy")(hook.__code__, strategy)


def schema_arguments(op: Any) -> list[Any]:
    """The arguments that an op declares, each with its `name` and `alias_info`."""
    return op._schema.arguments


_aten_library = torch.library.Library("aten", "IMPL")


def intercept(name: str, handler: Callable[..., Any]) -> None:
    """Offer calls of an aten op to `handler` before autograd. If it returns NotImplemented, torch's own kernel runs.

    Only tensor subclasses and dispatch modes carry the PythonTLSSnapshot key, so plain calls never come here.
    """
    original = torch.library.get_kernel(f"aten::{name}", "PythonTLSSnapshot")

    def kernel(keys: Any, *args: Any) -> Any:
        result = handler(*args)
        return original.call_boxed(keys, *args) if result is NotImplemented else result

    _aten_library.impl(name, kernel, "PythonTLSSnapshot", with_keyset=True)


def script_writers() -> list[tuple[type, str]]:
    """The methods, each with its class, by which TorchScript saves a module or a function."""
    names = "save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile"
    classes = _find("_C.ScriptModule"), _find("_C.ScriptFunction")
    return [(cls, name) for cls in classes for name in names if hasattr(cls, name)]


def values_in_script(script: Any) -> list[Any]:
    """The attributes and constants that TorchScript would save with this module or function."""
    attributes, functions = [], [script]
    if not isinstance(script, torch.jit.ScriptFunction):
        attributes = _find("_C._jit_debug_module_iterators")(script)["named_attributes_r"]
        functions = [script._get_method(name) for name in script._method_names()]
    graphs = [function.inlined_graph for function in functions]
    constants = [node.output().toIValue() for graph in graphs for node in graph.findAllNodes("prim::Constant")]
    return tree_leaves([attributes, constants])


# Where a module keeps its children, hooks and tensors. The public accessors are too slow to call for every token.
CHILDREN, FORWARD_HOOKS = "_modules", ("_forward_hooks", "_forward_pre_hooks")
TENSOR_TABLES = ("_parameters", "_buffers")
REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module


def parameter_tables(modules: Iterable[nn.Module]) -> Iterator[dict[str, Any]]:
    return map(operator.attrgetter("_parameters"), modules)


function_modes = _find("overrides._get_current_function_mode_stack", lambda: [None])
_DeviceContext = _find("utils._device.DeviceContext")  # the mode behind torch.set_default_device


def can_bypass_modules() -> bool:
    """Whether one kernel may stand in for many modules: no mode, transform, tracer or global hook needs their calls."""
    global_hooks = any(getattr(nn.modules.module, f"_global{name}", True) for name in FORWARD_HOOKS)
    function_mode = _in_function_mode() and any(type(mode) is not _DeviceContext for mode in function_modes())
    return not (global_hooks or _in_dispatch_mode() or function_mode or is_transformed() or _is_tracing())


_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled")


def active_checkpoint() -> object:
    """An object that identifies the innermost non-reentrant `checkpoint` call, or None outside one."""
    pack = (_saved_tensor_hooks(True) or [None])[0]
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


def is_in_autograd_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running, which turns forward-mode gradients off."""
    return not (_is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def hooks_registered() -> int:
    """A count that rises whenever a hook is registered, on any module."""
    return torch.utils.hooks.RemovableHandle.next_id


version_of = operator.attrgetter("_version")  # counts a tensor's changes in place
