"""Layers that read one input share an NVFP4 tensor scale, whatever they are called."""

import pytest
import torch
import torch.nn.functional as F
from quantize import architectures
from tiny_models import packed, tiny
from torch import nn
from torchao.quantization import FqnToConfig

from mxquant import MXConfig, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))


class Parallel(Three):
    def forward(self, x):
        alias = x
        return self.c(self.a(x) * self.b(input=alias))


class Chain(Three):
    def forward(self, x):
        x = self.a(x)
        if self.training:
            x = self.b(x)
        return self.c(x)


class Residual(Three):
    def forward(self, x):
        x += self.a(x)
        return self.b(x) + F.linear(x, self.c.weight)


class Inherited(Parallel):
    def forward(self, x):
        raise AssertionError("the search for siblings must not run the model")


class Comprehension(Three):
    def project(self, batch):
        return [layer(batch["x"]) for layer in (self.a, self.c)], self.b(batch["y"])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.deep = (nn.ModuleDict({name: nn.Linear(32, 32) for name in names}) for names in ("ab", "cd"))

    def forward(self, x):
        x = sum(layer(x) for layer in self.side.values())
        for layer in self.deep.values():
            x = layer(x)
        return x


def spread(model):
    """Gives each weight a largest value of its own."""
    for index, weight in enumerate(model.parameters()):
        if weight.dim() == 2:
            weight.data[0, 0] = 2 + index / 4
    return model


def sharing(model):
    """The last parts of the names of the layers, for each tensor scale that several have."""
    groups = {}
    for name, weight in packed(model).items():
        if weight.dim() == 2:
            groups.setdefault(float(weight.tensor_scale), []).append(name.replace(".base_layer", "").split(".")[-2])
    return {" ".join(sorted(names)) for names in groups.values() if len(names) > 1}


@pytest.mark.parametrize(
    ("cls", "wanted"),
    [
        (Parallel, {"a b"}),
        (Chain, set()),
        (Residual, {"b c"}),
        (Inherited, {"a b"}),
        (Comprehension, {"a c"}),
        (Branches, {"a b"}),
    ],
)
def test_the_input_decides(cls, wanted):
    quantize_(model := nn.Sequential(spread(cls())), NVFP4)
    assert sharing(model) == wanted


def test_names_decide_when_there_is_no_source():
    scope = {}
    exec("def forward(self, x): return self.wq_a(x) + self.wkv(x) + self.other(x)", scope)
    model = type("Generated", (nn.Module,), {"forward": scope["forward"]})()
    model.wq_a, model.wkv, model.other = (nn.Linear(32, 32) for _ in range(3))
    quantize_(spread(model), NVFP4)
    assert sharing(model) == {"wkv wq_a"}


def test_siblings_that_round_differently_still_share():
    search = MXConfig(round_scales_to_power_of_2=False, scale_rounding="search")
    quantize_(model := spread(Parallel()), FqnToConfig({"a": search, "b": NVFP4}))
    assert sharing(model) == {"a b"}
    assert (model.a.weight.format.scale_rounding, model.b.weight.format.scale_rounding) == ("search", "nearest")


def test_lora_wrappers_do_not_hide_siblings(hf, oracle, tmp_path):
    peft = oracle("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    quantize_(model := peft.get_peft_model(spread(tiny(dtype=torch.float32)), config), NVFP4)
    assert sharing(model) == {"k_proj q_proj v_proj", "gate_proj up_proj"}


@pytest.mark.filterwarnings("ignore:merging")
def test_a_merge_keeps_the_scale_of_siblings_with_unknown_names(hf, oracle):
    peft = oracle("peft")
    quantize_(model := spread(Parallel()), NVFP4)
    before = float(model.b.weight.tensor_scale)
    config = peft.LoraConfig(target_modules=["a"], init_lora_weights=False, lora_alpha=4000)
    merged = peft.get_peft_model(model, config).merge_and_unload()
    assert sharing(merged) == {"a b"} and float(merged.b.weight.tensor_scale) > before


@pytest.mark.parametrize(
    ("name", "kind", "wanted"),
    [
        ("BeamForCausalLM", "beam", "gate_proj k_proj q_proj v_proj"),
        ("DeepseekV4ForCausalLM", "deepseek_v4", "kv_proj q_a_proj"),
        ("T5ForConditionalGeneration", "t5", "k q v"),
    ],
)
def test_loading_finds_them_on_the_meta_device(hf, oracle, tmp_path, name, kind, wanted):
    spread(architectures.build(getattr(oracle("transformers"), name), kind)).save_pretrained(tmp_path)
    assert wanted in sharing(hf.load(tmp_path, NVFP4))
