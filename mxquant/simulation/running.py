"""Which of a model's modules is running on each thread, without a change to the model."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from mxquant._torch_private import active_checkpoint, function_modes, is_in_autograd_function, tree_leaves


class _Call(NamedTuple):
    module: nn.Module
    checkpoint: object  # what `active_checkpoint` gave when the call began
    in_function: bool  # whether it began inside an autograd function, as under reentrant checkpointing
    entered_mode: bool


class RunningModules:
    """Tracks calls of `modules`, and keeps `mode` active during them.

    A mode belongs to one thread, and is off during a backward pass. So it is entered again for a call on another
    thread, and for one that activation checkpointing repeats.
    """

    def __init__(self, modules: Container[nn.Module], mode: TorchFunctionMode) -> None:
        self._tracked, self._mode = modules, mode
        self._calls = defaultdict[int, list[_Call]](list)  # by thread
        self._is_tracking = self._is_checkpointed = False

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._exit, always_call=True):
            self._is_tracking = True
            try:
                with self._mode:
                    yield
            finally:
                self._is_tracking = False
                # KeyboardInterrupt skips the hooks. If it came in a backward pass, autograd has dropped the mode.
                self._stack.clear()

    @property
    def innermost(self) -> nn.Module | None:
        return self._stack[-1].module if self._stack else None

    def is_in_custom_function(self) -> bool:
        """Whether the running module has called an autograd function, whose backward pass is its own."""
        return bool(self._stack) and is_in_autograd_function() and not self._stack[-1].in_function

    def check_repeatable(self) -> None:
        """Raise if checkpointing would repeat the current op outside a module's call, where it would not be rounded."""
        if self._stack and active_checkpoint() is not self._stack[-1].checkpoint:
            raise RuntimeError(
                f"{type(self.innermost).__name__} checkpoints a function that makes a product of its own, which "
                "simulate cannot round again in the backward pass; pass a module to checkpoint(), or turn it off"
            )

    @property
    def _stack(self) -> list[_Call]:
        return self._calls[threading.get_ident()]

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module in self._tracked:
            if enters := self._mode not in function_modes():
                self._mode.__enter__()
            self._stack.append(call := _Call(module, active_checkpoint(), is_in_autograd_function(), enters))
            self._is_checkpointed |= call.checkpoint is not None or call.in_function

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.innermost is module:
            if self._stack.pop().entered_mode:
                self._mode.__exit__(None, None, None)
            if self._is_checkpointed and not self._stack:
                self._is_checkpointed = False
                for x in tree_leaves(output):
                    if isinstance(x, Tensor) and x.grad_fn is not None:
                        x.register_hook(self._check_still_tracking)

    def _check_still_tracking(self, grad: Tensor) -> None:
        if not self._is_tracking:
            raise RuntimeError(
                "this model uses activation checkpointing, which would repeat its forward pass without rounding; "
                "call backward() inside the `with simulate(...)` block"
            )
