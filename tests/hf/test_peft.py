import pytest
import torch
from helpers import relative_error, with_lora
from tiny_models import IDS, logits, packed, snapshot, tiny

from mxquant import MXConfig, dequantize_, quantize_


@pytest.fixture(scope="module")
def peft(oracle):
    return oracle("peft")


def reloaded(hf, folder, config, kind="llama"):
    quantize_(model := tiny(kind, torch.float32), config)
    hf.save(model, folder)
    return hf.load(folder)


def train(model, steps):
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(IDS, labels=IDS).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_training_matches_a_dense_base_with_the_same_values(peft, hf, tmp_path, kind):
    base, dense = reloaded(hf, tmp_path, MXConfig(), kind), hf.load(tmp_path)
    dequantize_(dense)
    before = snapshot(base)
    model = with_lora(peft, base, fan_in_fan_out=kind == "gpt2").eval()
    losses = train(model, 4)
    assert losses[-1] < losses[0] - 0.1
    assert losses == pytest.approx(train(with_lora(peft, dense, fan_in_fan_out=kind == "gpt2").eval(), 4), rel=2e-3)
    assert packed(model) and all(weight.grad is None for weight in packed(model).values())
    assert snapshot(model.unload()) == before


def test_adapters_save_and_load_over_a_packed_base(peft, hf, tmp_path):
    model = with_lora(peft, reloaded(hf, tmp_path / "base", MXConfig()))
    train(model, 1)
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(hf.load(tmp_path / "base"), tmp_path / "adapter")), logits(model)
    )
    for wrapped in model, model.get_base_model():
        with pytest.raises(TypeError, match="merge_and_unload"):
            hf.save(wrapped, tmp_path / "out")


@pytest.mark.filterwarnings("ignore:.*has no packed form")
def test_dora_trains_as_on_a_dense_base(peft):
    base, dense = tiny(dtype=torch.float32), tiny(dtype=torch.float32)
    quantize_(base, MXConfig()), quantize_(dense, MXConfig()), dequantize_(dense)
    losses = [train(with_lora(peft, model, use_dora=True), 3) for model in (base, dense)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3) and losses[0][-1] < losses[0][0] - 0.1


@pytest.mark.parametrize("how", ["hf.load", "quantize_"])
def test_the_usual_preparation_keeps_the_dtype_and_turns_checkpointing_on(peft, hf, tmp_path, how):
    (model := tiny()).save_pretrained(tmp_path)
    if how == "hf.load":
        model = hf.load(tmp_path, MXConfig())
    else:
        quantize_(model, MXConfig())
    before = snapshot(model)
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_activation_checkpointing and snapshot(model) == before
    first, second = train(with_lora(peft, model).train(), 2)
    assert second < first


def test_a_packed_head_in_modules_to_save_is_trained_dense(peft):
    quantize_(model := tiny(dtype=torch.float32), MXConfig(), lambda module, name: True)
    model = with_lora(peft, model, target_modules=["q_proj"], modules_to_save=["lm_head"])
    first, second = train(model, 2)
    assert second < first - 0.1
    assert "lm_head.weight" not in packed(merged := model.merge_and_unload())
    assert "model.embed_tokens.weight" in packed(merged)


def test_trainer_saves_checkpoints_and_resumes_exactly(peft, hf, tmp_path):
    import transformers

    tiny().save_pretrained(tmp_path / "base")

    def run(folder, checkpoint=None):
        base = hf.load(tmp_path / "base", MXConfig(), filter_fn=lambda module, name: True)
        model = with_lora(peft, peft.prepare_model_for_kbit_training(base), target_modules=["q_proj", "lm_head"])
        options = dict(max_steps=4, save_steps=2, per_device_train_batch_size=1, learning_rate=0.02, use_cpu=True)
        arguments = transformers.TrainingArguments(tmp_path / folder, disable_tqdm=True, **options)
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model

    whole = run("whole")
    assert snapshot(run("resumed", str(tmp_path / "whole" / "checkpoint-2"))) == snapshot(whole)
    assert whole.get_base_model().lm_head.lora_B["default"].weight.any()


@pytest.mark.parametrize("format", ["mxquant", "compressed-tensors"])
def test_an_adapter_reloads_with_its_base(peft, hf, oracle, tmp_path, format):
    quantize_(model := tiny(), MXConfig())
    hf.save(model, tmp_path / "base", format)
    model = with_lora(peft, hf.load(tmp_path / "base"), init_lora_weights=False, task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter")
    options = {}
    if format == "compressed-tensors":  # transformers reads that itself, into layers that have no `weight` at first.
        oracle("compressed_tensors")
        options["quantization_config"] = oracle("transformers").CompressedTensorsConfig(dequantize=True)
    auto = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **options)
    assert relative_error(logits(auto), logits(model)) < 0.03
    assert len(packed(auto)) == (14 if format == "mxquant" else 0)


def test_an_adapter_reloads_with_a_base_that_is_quantized_as_it_loads(peft, hf, tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    model = with_lora(peft, hf.load(tmp_path / "base", MXConfig()), init_lora_weights=False, task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter")
    auto = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", quantization_config=MXConfig())
    assert len(packed(auto)) == 14 and torch.equal(logits(auto), logits(model))


def test_pissa_starts_from_dense_weights(peft):
    expected = logits(dense := tiny(dtype=torch.float32))
    quantize_(model := with_lora(peft, dense, init_lora_weights="pissa"), MXConfig(elem_dtype="int8"))
    assert len(packed(model)) == 14 and relative_error(logits(model), expected) < 0.03


def initialization(peft, model, method):
    """A config for one of PEFT's initializations, and its calibration if it has one."""
    options = {"corda": {"corda_config": peft.tuners.lora.config.CordaConfig()}}.get(method, {})
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=method, **options)
    if method == "corda":
        peft.tuners.lora.corda.preprocess_corda(model, config, run_model=lambda: model(IDS[:1]))
    elif method == "lora_ga":
        config.lora_ga_config = peft.LoraGAConfig()
        for name, layer in model.named_modules():  # what `preprocess_loraga` leaves
            if name.endswith(("q_proj", "v_proj")):
                layer._peft_loraga_grad = torch.randn(layer.weight.shape)
    return config


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["olora", "pissa", "pissa_niter_2", "corda", "lora_ga"])
def test_an_initialization_that_rewrites_a_packed_base_is_refused(peft, oracle, method, dtype):
    oracle("peft.tuners.lora.corda")
    quantize_(model := tiny(dtype=dtype, num_hidden_layers=1), MXConfig())
    before, expected = snapshot(model), logits(model)
    with pytest.raises(TypeError, match=r"rewrites the base weights.*dequantize_"):
        peft.get_peft_model(model, initialization(peft, model, method))
    assert snapshot(model) == before and torch.equal(logits(model), expected)


def test_so_is_a_second_adapter_and_a_saved_one(peft, tmp_path):
    with_lora(peft, tiny(dtype=torch.float32), init_lora_weights="olora").save_pretrained(tmp_path)
    quantize_(base := tiny(dtype=torch.float32), MXConfig())
    with pytest.raises(TypeError, match="rewrites the base weights"):
        peft.PeftModel.from_pretrained(base, tmp_path)
    before = snapshot(model := with_lora(peft, base))
    with pytest.raises(TypeError, match="rewrites the base weights"):
        model.add_adapter("second", initialization(peft, model, "olora"))
    assert snapshot(model) == before


@pytest.mark.parametrize("method", ["gaussian", "orthogonal", "mica", "nora"])
def test_other_initializations_keep_the_outputs(peft, method):
    quantize_(model := tiny(dtype=torch.float32, num_hidden_layers=1), MXConfig())
    expected, weights = logits(model), list(packed(model).values())
    model = peft.get_peft_model(model, initialization(peft, model, method))
    assert relative_error(logits(model), expected) < 1e-4
    assert all(new is old for new, old in zip(packed(model).values(), weights, strict=True))
