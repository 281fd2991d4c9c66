"""Run as a script, where vLLM can be imported: loads each folder that is named on stdin with vLLM's own code.

vLLM parses the config, builds the model, picks each layer's scheme and loads the tensors. Its compiled kernels need a
GPU, so this script stands in for three things:

- Linear layers get vLLM's emulation kernels where those run in plain torch: NVFP4 and MXFP8. Other layers, and experts,
  are decoded by `servers.decode` from the parameters that vLLM has filled.
- Attention is torch's, without a KV cache.
- The Hadamard transform is a product with the matrix that compressed-tensors makes.

Each line of stdin is a request from `servers.VLLM`, and is answered by a line on stdout.
"""

# ruff: noqa: E402  vLLM reads its settings as it is imported.
import gc
import importlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR", TORCHDYNAMO_DISABLE="1")
sys.modules["mxquant"] = None
answers, sys.stdout = sys.stdout, sys.stderr
gc.disable()

import torch
import torch.nn.functional as F
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from servers import decode
from vllm import _custom_ops, distributed
from vllm.config import CompilationConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.linear import EmulationMxfp8LinearKernel, EmulationNvFp4LinearKernel
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

LAYERS = "vllm.model_executor.layers"
SCHEMES = f"{LAYERS}.quantization.compressed_tensors.schemes.compressed_tensors"
EXPERTS = f"{LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"


class NVFP4Kernel(EmulationNvFp4LinearKernel):
    """vLLM's emulation always rounds the input. Without activations, only its decoding of the weight is used."""

    def __init__(self, use_a16=False):
        self.use_a16 = use_a16

    def matrix(self, layer):
        parts = layer.weight, layer.weight_scale, layer.weight_global_scale
        return dequantize_to_dtype(*parts, torch.float32, swizzle=False)

    def apply_weights(self, layer, x, bias=None):
        return (
            F.linear(x, self.matrix(layer).to(x.dtype), bias) if self.use_a16 else super().apply_weights(layer, x, bias)
        )


class MXFP8Kernel(EmulationMxfp8LinearKernel):
    def __init__(self, **_):
        pass

    def matrix(self, layer):
        return self.apply_weights(layer, torch.eye(layer.weight.shape[1])).T


class DecodingKernel(MagicMock):
    """For the formats whose emulation needs Triton or Quark. It never rounds the input."""

    def matrix(self, layer):
        if self.kind == "fp8":  # vLLM has transposed it.
            return decode(layer.weight.T, layer.weight_scale.view(-1, 1), "fp8")
        return decode(layer.weight, layer.weight_scale, self.kind)

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x, self.matrix(layer).to(x.dtype), bias)


def attend(self, query, key, value):
    query, key, value = (x.view(len(x), -1, self.head_size).transpose(0, 1) for x in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.impl.scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def hadamard(x, inplace):
    return x @ deterministic_hadamard_matrix(x.shape[-1], x.dtype) / x.shape[-1] ** 0.5


def decoding(kind):
    return lambda *args, **kwargs: DecodingKernel(kind=kind, input_quant_key=lambda: None)


def no_backend(*args, **kwargs):
    return MagicMock(), MagicMock()


def stand_in_for_the_gpu():
    for module, name, replacement in (
        (f"{SCHEMES}_w4a4_nvfp4", "init_nvfp4_linear_kernel", NVFP4Kernel),
        (f"{SCHEMES}_w8a8_mxfp8", "init_mxfp8_linear_kernel", MXFP8Kernel),
        (f"{SCHEMES}_w4a4_mxfp4", "init_mxfp4_linear_kernel", decoding("mxfp4")),
        (f"{SCHEMES}_w6a8_mxfp6", "init_mxfp6_linear_kernel", decoding("mxfp6")),
        (f"{SCHEMES}_w8a8_fp8", "init_fp8_linear_kernel", decoding("fp8")),
        (f"{SCHEMES}_w8a16_fp8", "init_wfp8_a16_linear_kernel", decoding("fp8")),
        (f"{EXPERTS}_w4a4_nvfp4", "select_nvfp4_moe_backend", no_backend),
        (f"{EXPERTS}_w6a8_mxfp6", "select_humming_moe_experts", MagicMock()),
        (f"{EXPERTS}_w8a8_fp8", "select_fp8_moe_backend", no_backend),
        (f"{EXPERTS}_w8a8_mxfp8", "select_mxfp8_moe_backend", no_backend),
        (f"{LAYERS}.quantization.mxfp4", "select_mxfp4_moe_backend", no_backend),
        (f"{LAYERS}.fused_moe.unquantized_fused_moe_method", "select_unquantized_moe_backend", no_backend),
    ):
        getattr(module := importlib.import_module(module), name)  # This raises if vLLM has renamed it.
        setattr(module, name, replacement)
    platform = type(current_platform)
    platform.get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    platform.check_and_update_config = classmethod(lambda cls, config: None)  # It prepares the CPU's engine.
    UnquantizedLinearMethod.process_weights_after_loading = lambda self, layer: None
    UnquantizedLinearMethod.apply = lambda self, layer, x, bias=None: F.linear(x, layer.weight, bias)
    Attention.forward, _custom_ops.hadacore_transform = attend, hadamard


def linear_matrices(model, name, layer):
    """The matrices of a layer that may be fused, by their own names."""
    if hasattr(layer, "scheme"):
        layer.quant_method.process_weights_after_loading(layer)
        kernel = next(value for value in vars(layer.scheme).values() if hasattr(value, "matrix"))
        matrix = kernel.matrix(layer)
    else:
        matrix = layer.weight.float()
    if transform := getattr(layer.quant_method, "input_transform", None):
        matrix = matrix @ transform(torch.eye(matrix.shape[1])).T
    if isinstance(layer, VocabParallelEmbedding):
        return {name: matrix[: layer.org_vocab_size]}
    parent, _, leaf = layer.prefix.rpartition(".")  # Its name in the model may run through wrappers.
    parts = model.packed_modules_mapping.get(leaf, [leaf])
    matrices = matrix.split(layer.output_partition_sizes) if parts[1:] else [matrix]
    return {f"{parent}.{part}": each for part, each in zip(parts, matrices, strict=True)}


def expert_matrices(name, layer):
    method, found = type(layer.quant_method).__name__.lower(), {}
    kind = next((kind for kind in ("nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8") if kind in method), None)
    # For some kernels, vLLM pads the matrices.
    sizes = layer.moe_config.intermediate_size_per_partition_unpadded, layer.moe_config.hidden_dim_unpadded
    for stack, projections in ("w13", ["gate_proj", "up_proj"]), ("w2", ["down_proj"]):
        parts = {key.removeprefix(f"{stack}_"): value for key, value in layer.named_parameters() if stack in key}
        for index, codes in enumerate(parts.get("weight_packed", parts.get("weight"))):
            matrix = decode(codes, parts["weight_scale"][index], kind) if kind else codes.float()
            if kind == "nvfp4":  # vLLM applies the gate's tensor scale to the up projection too.
                matrix = matrix / parts["weight_global_scale"][index].flatten()[0]
            for projection, each in zip(projections, matrix.chunk(len(projections)), strict=True):
                rows, columns = sizes if stack == "w13" else reversed(sizes)
                found[f"{name.partition('.experts')[0]}.experts.{index}.{projection}"] = each[:rows, :columns]
    return found


def read(folder, ids):
    stored = json.loads((folder / "config.json").read_text())
    architecture = stored["architectures"][0]
    # Given the class, vLLM does not start a process to inspect it.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    settings = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True, dtype=stored["dtype"])
    config = VllmConfig(model_config=settings, compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{store.name}/store", 0, "gloo")
        distributed.destroy_model_parallel()  # A mixture of experts needs other process groups than a dense model.
        distributed.initialize_model_parallel()
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(settings.dtype):
            model = loader.create_model(config, settings)
            loader.load_weights(model, settings)
        matrices, input_scales = {}, {}
        for name, layer in model.named_modules():
            scales = {key: value for key, value in layer._parameters.items() if key.endswith("input_global_scale")}
            input_scales |= {f"{name}.{key}": (1 / value).unique().tolist() for key, value in scales.items()}
            is_tied = name == "lm_head" and settings.hf_config.tie_word_embeddings
            if isinstance(layer, LinearBase | VocabParallelEmbedding) and not is_tied:
                matrices |= linear_matrices(model, name, layer)
            elif any(key.startswith("w13_weight") for key in layer._parameters):
                matrices |= expert_matrices(name, layer)
        result = {"matrices": {name: x.data for name, x in matrices.items()}, "input_scales": input_scales}
        if ids is not None:
            hidden = model(torch.tensor(ids), torch.arange(len(ids)))
            result["logits"] = hidden.float() @ matrices.get("lm_head", matrices["model.embed_tokens"]).T
        return result


if __name__ == "__main__":
    stand_in_for_the_gpu()
    gc.freeze()
    gc.enable()
    with (store := tempfile.TemporaryDirectory()):
        for line in sys.stdin:
            request = json.loads(line)
            try:
                result = read(Path(request["folder"]), request["ids"])
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1].filename
                result = {"error": traceback.format_exc(), "in_vllm": place != __file__}
            torch.save(result, request["result"])
            print(file=answers, flush=True)
