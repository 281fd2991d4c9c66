"""From a transformers model to the records that the decoder kernels read. The records point into its own weights."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from mxquant import _torch_private
from mxquant.backends import abi, native
from mxquant.formats import DENSE_DTYPES
from mxquant.hf.families import family_of
from mxquant.hf.fusing.errors import Unfusable
from mxquant.hf.fusing.snapshot import Snapshot
from mxquant.tensor import MXTensor

_SILU = ("SiLU", "SiLUActivation")


class Description:
    """`record` holds for as long as `snapshot` sees no change. Raises Unfusable for what the kernels cannot run."""

    def __init__(self, model: Any) -> None:
        self.family, self.snapshot = family_of(model.config_class.model_type).layers, Snapshot()
        self.rounds_activations = False
        self.input_dtypes = set(DENSE_DTYPES)  # those in which the model would also keep its cache and its output
        self._home, self._read = type(model).__module__, self.snapshot.setting
        self._paths = {module: path for path, module in model.named_modules()}
        config = self._read(weakref.proxy(model), "config")  # The model holds this object.
        if (attention := self._read(config, "_attn_implementation")) not in ("eager", "sdpa", "flex_attention"):
            raise Unfusable(f"the attention implementation is {attention}")
        parts = self.snapshot.children(weakref.proxy(model))
        layers = list(self.snapshot.children(parts["layers"]).values())
        if not layers or len(layers) != self._read(config, "num_hidden_layers"):
            raise Unfusable(f"the model has {len(layers)} layers, and its config {config.num_hidden_layers}")
        self._width, self._head_size = (
            config.hidden_size,
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        )
        records = (abi.Layer * len(layers))(*(self._layer(layer, index, config) for index, layer in enumerate(layers)))
        heads = [matrix.outputs // self._head_size for matrix in (records[0].query, records[0].key)]
        self.record = abi.Decoder(
            records, len(layers), self._width, *heads, self._head_size, self._norm(parts["norm"], self._width)
        )
        self.snapshot.finish()
        del self._paths

    def _enter(self, module: nn.Module, *class_names: str) -> dict[str, nn.Module]:
        """The children of a module, which must be of the family's own classes or of one that is named."""
        kind = type(module)
        known = kind.__name__ in class_names and kind.__module__.startswith(("torch.nn.", "transformers."))
        if not (known if class_names else kind.__module__ == self._home):
            cause = "has an adapter" if hasattr(module, "base_layer") else f"is a {kind.__module__}.{kind.__name__}"
            raise Unfusable(f"{self._paths[module]} {cause}")
        self.snapshot.replace_call(module, self._paths[module])
        return {} if class_names else self.snapshot.children(module)

    def _layer(self, module: nn.Module, index: int, config: Any) -> abi.Layer:
        parts, layer = self._enter(module), abi.Layer()
        layer.attention_norm = self._norm(parts["input_layernorm"], self._width)
        layer.mlp_norm = self._norm(parts["post_attention_layernorm"], self._width)
        layer.residual_scale = self._read(module, "residual_multiplier") if self.family.multipliers else 1
        windows = self.family.windows
        if windows == "all" or (
            windows == "by type" and self._read(config, "layer_types")[index] == "sliding_attention"
        ):
            layer.window = self._read(config, "sliding_window") or 0
        self._attention(layer, parts["self_attn"], index)
        mlp = self._enter(parts[self.family.mlp])
        if self.family.router not in mlp:  # Qwen's mixtures may have some plain layers.
            self._mlp(layer, mlp)
            return layer
        self._refuse_noise(parts[self.family.mlp], "jitter_noise")
        layer.experts = self._experts(mlp[self.family.router], mlp["experts"])
        if self.family.shared_expert:
            self._mlp(layer, self._enter(mlp["shared_expert"]))
            layer.mlp_gate = self._linear(mlp["shared_expert_gate"])
        return layer

    def _refuse_noise(self, module: nn.Module, amount: str) -> None:
        if hasattr(module, amount) and self._read(module, amount) and self._read(module, "training"):
            raise Unfusable(f"the model is in training mode, with {amount}")

    def _attention(self, layer: abi.Layer, module: Any, index: int) -> None:
        parts = self._enter(module)
        self._refuse_noise(module, "attention_dropout")
        if [self._read(module, name) for name in ("layer_idx", "head_dim", "is_causal")] != [
            index,
            self._head_size,
            True,
        ]:
            raise Unfusable(f"{self._paths[module]} is out of place, resized or not causal")
        layer.query, layer.key, layer.value, layer.output = (self._linear(parts[f"{name}_proj"]) for name in "qkvo")
        layer.attention_scale = self._read(module, "scaling")
        if self.family.head_norms:
            layer.query_norm, layer.key_norm = (self._norm(parts[f"{name}_norm"], self._head_size) for name in "qk")
        if self.family.sinks:
            layer.sinks = self._values(module, "sinks", (layer.query.outputs // self._head_size,))

    def _mlp(self, layer: abi.Layer, parts: dict[str, nn.Module]) -> None:
        self._enter(parts["act_fn"], *_SILU)
        layer.gate, layer.up, layer.down = (self._linear(parts[f"{name}_proj"]) for name in ("gate", "up", "down"))

    def _experts(self, router: Any, module: Any) -> abi.Experts:
        self._enter(router)
        parts, experts, clamped = self._enter(module), abi.Experts(), self.family.clamped_experts
        experts.router = self._matrix(router, "weight", "bias" if clamped else None)
        experts.top_k = self._read(router, "top_k")
        experts.renormalize = self._read(router, "norm_topk_prob") if self.family.optional_renormalization else True
        stack, transposed = (experts.router.outputs,), self._read(module, "is_transposed")
        experts.gate_up, experts.down = (
            self._matrix(module, name, f"{name}_bias" if clamped else None, stack, transposed)
            for name in ("gate_up_proj", "down_proj")
        )
        if clamped:
            experts.clamped, experts.alpha, experts.limit = (
                True,
                self._read(module, "alpha"),
                self._read(module, "limit"),
            )
        else:
            self._enter(parts["act_fn"], *_SILU)
        return experts

    def _norm(self, module: nn.Module, size: int) -> abi.Norm:
        self._enter(module)
        weight = self._values(module, "weight", (size,))
        if not self.family.norms_keep_dtype:
            self.input_dtypes &= {DENSE_DTYPES[weight.dtype], torch.float32}
        return abi.Norm(weight, self._read(module, "variance_epsilon"))

    def _linear(self, module: nn.Module) -> abi.Matrix:
        self._enter(module, "Linear")
        return self._matrix(module, "weight", "bias")

    def _matrix(
        self, module: nn.Module, name: str, bias: str | None, stack: tuple[int, ...] = (), transposed: bool = False
    ) -> abi.Matrix:
        """A weight of shape [*stack, outputs, inputs], or if `transposed` [*stack, inputs, outputs]."""
        weight, path = getattr(module, name), f"{self._paths[module]}.{name}"
        if isinstance(weight, MXTensor):
            self.snapshot.parameter(module, name)
            packed, activations = weight.packed, weight.activations
            packed.check()
            if (
                weight.axis != weight.dim() - 1 - transposed
                or packed.shape[:-2] != stack
                or not all(map(_is_readable, weight._parts()))
            ):
                raise Unfusable(f"{path} is not on the CPU in contiguous blocks along its inputs")
            if not native.fuses(packed.format, activations):
                raise Unfusable(
                    f"{path} is {packed.format.spec} with activations in {activations and activations.spec}"
                )
            self.rounds_activations |= activations is not None
            matrix = native.matrix_record(packed, activations)
        elif transposed:
            raise Unfusable(f"{path} is dense and stored transposed")
        else:
            outputs, inputs = weight.shape[-2:]
            matrix = abi.Matrix(
                dense=self._values(module, name, (*stack, outputs, inputs)), inputs=inputs, outputs=outputs
            )
        if bias is not None:
            matrix.bias = self._values(module, bias, (*stack, matrix.outputs))
        return matrix

    def _values(self, module: nn.Module, name: str, shape: tuple[int, ...]) -> abi.Values:
        x = self.snapshot.parameter(module, name)
        if x is None:
            return abi.Values()
        if not _is_readable(x) or x.dtype not in DENSE_DTYPES or x.shape != shape:
            raise Unfusable(
                f"{self._paths[module]}.{name} is not a contiguous float tensor of shape {shape} on the CPU"
            )
        return abi.Values(x.data_ptr(), DENSE_DTYPES.index(x.dtype))


def _is_readable(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided and _torch_private.is_plain(x) and x.is_contiguous()
