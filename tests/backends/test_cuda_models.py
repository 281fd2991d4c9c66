"""Whole workflows on a GPU give what they give on the CPU."""

import copy
import statistics

import pytest
import torch
from helpers import relative_error
from tiny_models import example, packed, snapshot, tiny

import mxquant
from mxquant import Float8Config, MXConfig, MXTrainingConfig

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("hf"),  # A borrowed machine's transformers may be too old.
]

CONFIGS = {
    "mxfp4": MXConfig(),
    "nvfp4": MXConfig(round_scales_to_power_of_2=False),
    "w4a8-hadamard": MXConfig(activation_dtype="int8", hadamard=True),
    "fp8": Float8Config(quantize_activations=True),
}


def quantized(kind, config, device, dtype=torch.float32):
    model = tiny(kind, dtype).to(device)
    mxquant.quantize_(model, config)
    return model


def stored(model):
    return snapshot(copy.deepcopy(model).cpu())


@torch.no_grad()
def logits(model, tokens=12):
    return model(example(model)[:, :tokens].to(model.device)).logits.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_quantizing_and_running(kind, config, dtype):
    expected, model = (quantized(kind, CONFIGS[config], device, dtype) for device in ("cpu", "cuda"))
    assert packed(model) and stored(model) == stored(expected)
    for tokens in (1, 12):
        # The median over tokens, since a rounding can send one of them to another expert.
        errors = map(relative_error, logits(model, tokens).flatten(0, 1), logits(expected, tokens).flatten(0, 1))
        assert statistics.median(errors) < (0.05 if dtype.itemsize == 4 else 0.2)
    assert torch.equal(logits(expected.cuda()), logits(model))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_saving_and_loading(kind, tmp_path):
    model = quantized(kind, MXConfig(), "cuda", torch.bfloat16)
    mxquant.save(model, tmp_path / "model.safetensors")
    mxquant.hf.save(model, tmp_path / "folder")
    mxquant.load(plain := tiny(kind).cuda(), tmp_path / "model.safetensors")
    for loaded in (plain, mxquant.hf.load(str(tmp_path / "folder"), device_map="cuda")):
        assert all(weight.is_cuda for weight in loaded.parameters())
        assert stored(loaded) == stored(model) and torch.equal(logits(loaded), logits(model))


def test_quantizing_while_loading(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = mxquant.hf.load(str(tmp_path), MXConfig(), device_map="cuda")
    assert model.device.type == "cuda" and stored(model) == stored(quantized("llama", MXConfig(), "cpu", model.dtype))


@pytest.mark.parametrize("config", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_gptq_and_compare(kind, config):
    dense, batches = tiny(kind, torch.float32).cuda(), [torch.randint(96, (8, 48), device="cuda") for _ in range(4)]
    rounded, solved = quantized(kind, CONFIGS[config], "cuda"), copy.deepcopy(dense)
    mxquant.gptq_(solved, CONFIGS[config], batches)
    assert packed(solved).keys() == packed(rounded).keys()
    with torch.no_grad():
        exact, *results = (model(batches[0]).logits.cpu() for model in (dense, solved, rounded))
    assert relative_error(results[0], exact) < relative_error(results[1], exact)
    assert "q_proj" in str(mxquant.compare(dense, solved, batches))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("forward", [None, MXConfig()], ids=["dense", "mxfp4"])
def test_training(forward, autocast):
    model, ids = quantized("llama", MXTrainingConfig(forward=forward), "cuda"), torch.randint(96, (4, 32)).cuda()
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 3e-3), []
    for _ in range(40):
        with torch.autocast("cuda", torch.bfloat16, autocast):
            losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 3


def test_lora(oracle):
    peft, gradients = oracle("peft"), []
    for device in ("cpu", "cuda"):
        settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(quantized("llama", MXConfig(), "cpu"), settings).to(device)
        ids = example(model).to(device)
        model(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad]))
    assert relative_error(*gradients) < 1e-3
