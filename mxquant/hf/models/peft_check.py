"""Recognising a model that PEFT has wrapped, without importing PEFT. `hf.adapters` has the support for merging."""

from torch import nn


def check_no_adapters(model: nn.Module) -> None:
    """Raise if PEFT has wrapped layers, whose names no plain model could load."""
    if isinstance(model, nn.Module) and any(name.split(".")[-1] == "base_layer" for name, _ in model.named_modules()):
        raise TypeError(
            "this model has PEFT adapters; save them with the PEFT model's save_pretrained(), "
            "or fold them in with its merge_and_unload() first"
        )
