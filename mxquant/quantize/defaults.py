"""The modules that stay dense unless a `filter_fn` picks them.

transformers' classes are known by their names, so that it need not be installed. Only the model's structure is read,
which is the same on the meta device.
"""

import re
from collections.abc import Iterator

from torch import nn

from mxquant._layers import CONVOLUTIONS

CONVOLUTION = (
    "a convolution; pick it in a recipe, or with a filter_fn such as "
    "`lambda module, fqn: isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))`"
)
_HEAD_NAME = re.compile(r"(\w+_)?(head|classifier)|score|qa_outputs")
# Small layers that vLLM or SGLang builds dense, whatever a checkpoint's config says. Routers are such layers too.
# The gates of linear attention have a row for each head, which is too few for the servers' 4-bit kernels.
_SERVED_DENSE = re.compile(
    r"(.*\.)?(multi_modal_projector|embedding_projection|indexer\.(wk|weights_proj)|linear_attn\.in_proj_(a|b|ba))"
)
_SERVED_DENSE_IN_CLASSIFIERS = re.compile(r"(\w+\.)?pooler|classifier")


def dense_by_default(model: nn.Module) -> dict[nn.Module, str]:
    """Each such module of the model, with the reason."""
    convolutions = [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]
    reasons: dict[nn.Module, str] = dict.fromkeys(convolutions, CONVOLUTION)
    reasons |= dense_in_servers(model)
    for fqn, module in model.named_modules():
        if _is_transformers_model(module):
            reasons |= {part: "the task head" for head in _task_heads(module) for part in head.modules()}
        if fqn.rpartition(".")[2] in ("lora_A", "lora_B"):
            reasons |= dict.fromkeys(module.modules(), "a LoRA adapter")
        elif isinstance(module, nn.Embedding):
            reasons[module] = "an embedding"
        getter = getattr(module, "get_output_embeddings", None)
        if callable(getter) and isinstance(head := getter(), nn.Module):
            reasons[head] = "the output head"
        if "lm_head" in fqn.split("."):
            reasons[module] = "the output head"
    return reasons


def dense_in_servers(model: nn.Module) -> dict[nn.Module, str]:
    """The modules of a transformers model whose weights servers read only if they are dense, with the reason."""
    reasons: dict[nn.Module, str] = {}
    of_transformers = {module for module in model.modules() if type(module).__module__.startswith("transformers.")}
    for module in model.modules():
        if _is_transformers_model(module):
            of_transformers.update(module.modules())  # A user's own model has classes from elsewhere.
            classifies = type(module).__name__.endswith(("ForSequenceClassification", "ForTokenClassification"))
            for fqn, layer in module.named_modules():
                if _SERVED_DENSE.fullmatch(fqn) or (classifies and _SERVED_DENSE_IN_CLASSIFIERS.fullmatch(fqn)):
                    reasons |= dict.fromkeys(layer.modules(), "servers keep it dense")
        if module in of_transformers:
            reasons |= {part: "a router or gate of experts" for router in _routers(module) for part in router.modules()}
    return reasons


def _is_transformers_model(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def _task_heads(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that a task model adds to its base model. Fine-tuning trains them, which a packed weight refuses."""
    base = model.base_model
    for name, child in model.named_children():
        if base is model:  # Some task models hold their body in several children, as T5ForQuestionAnswering does.
            if any(re.search("For[A-Z]", cls.__name__) for cls in type(model).__mro__) and _HEAD_NAME.fullmatch(name):
                yield child
        elif child is not base and (_HEAD_NAME.fullmatch(name) or not _is_network(child)):
            yield child


def _is_network(module: nn.Module) -> bool:
    """Whether this is a second network beside the base model, such as a vision tower or an autoencoder's decoder."""
    return any(_is_transformers_model(part) or type(part).__name__.endswith("Attention") for part in module.modules())


def _routers(block: nn.Module) -> Iterator[nn.Module]:
    """The children that choose or weigh experts. They are tiny, and servers read them only as dense weights."""
    children = dict(block.named_children())
    has_experts = any("expert" in name for name in children)
    for name, child in children.items():
        if name in ("router", "router_gate") or (has_experts and (name == "gate" or name.endswith("expert_gate"))):
            yield child
