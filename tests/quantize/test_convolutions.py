"""Models with convolutions, through each function that chooses, stores, trains or measures packed weights."""

import copy
import io

import pytest
import torch
import torchao.quantization
from torch import nn
from torchao.quantization import FqnToConfig

import mxquant
from mxquant import Float8Config, MXConfig, MXTensor, MXTrainingConfig, choose_formats, compare, gptq_, quantize_
from mxquant.accuracy.gptq.statistics import Statistics

pytestmark = pytest.mark.filterwarnings("error:.*no packed form")

NVFP4 = MXConfig(round_scales_to_power_of_2=False)
PICKED = ("2.weight", "4.weight", "6.weight", "10.weight")


def everything(module, fqn):
    return hasattr(module, "weight")


def network(rank=2):
    conv = getattr(nn, f"Conv{rank}d")
    return nn.Sequential(
        *(conv(2, 40, 3, padding=1), nn.ReLU()),
        *(conv(40, 64, 2, padding="same", dilation=2, padding_mode="reflect"), nn.ReLU()),
        *(conv(64, 64, 1, stride=2), nn.ReLU()),
        *(conv(64, 32, 2, groups=2), conv(32, 32, 1, groups=32)),
        *(getattr(nn, f"AdaptiveAvgPool{rank}d")(2), nn.Flatten(), nn.Linear(32 * 2**rank, 16)),
    )


def inputs(rank=2, count=4):
    return torch.randn(count, 2, *[{1: 64, 2: 10, 3: 6}[rank]] * rank)


def packed_names(model):
    return tuple(name for name, weight in model.named_parameters() if isinstance(weight, MXTensor))


def quantized(model, config):
    model = copy.deepcopy(model)
    quantize_(model, config, everything)
    return model


def test_convolutions_stay_dense_by_default_and_the_summary_says_how_to_pick_them():
    summary = quantize_(network(), MXConfig())
    assert summary.quantized == ("10.weight",)
    advice = str(summary).splitlines()[1]
    assert advice.startswith("Skipped 0.weight, 2.weight and 3 more: a convolution; pick it in a recipe, or with")
    assert quantize_(network(), MXConfig(), eval(advice.split("`")[1])).quantized == PICKED


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_filter_packs_along_the_input_channels(rank):
    dense, x = network(rank), inputs(rank)
    model = copy.deepcopy(dense)
    summary = quantize_(model, MXConfig(), everything)
    assert summary.quantized == packed_names(model) == PICKED
    assert list(summary.skipped) == ["0.weight", "7.weight"]
    assert all("would enlarge" in reason for reason in summary.skipped.values())
    assert "weight=mxfp4" in str(model[2])
    for name in PICKED:
        weight = dense.get_parameter(name)
        weight.data = mxquant.fake_quantize(weight.movedim(1, -1), MXConfig()).movedim(-1, 1).detach()
    torch.testing.assert_close(model(x), dense(x), rtol=0, atol=1e-4)


def test_a_recipe_picks_a_convolution_by_name_but_not_by_default():
    model = network()
    quantize_(model, FqnToConfig({"2": NVFP4, "re:[67]": MXConfig(), "_default": MXConfig()}))
    assert packed_names(model) == ("2.weight", "6.weight", "10.weight")


def test_transposed_convolutions_stay_dense():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ConvTranspose2d(32, 32, 2))
    assert quantize_(model, MXConfig(), everything).skipped == {
        "1.weight": "transposed convolutions have no packed form"
    }


@pytest.mark.parametrize(
    ("config", "dtype", "fewest_inputs"),
    [(MXConfig(), torch.float32, 5), (MXConfig(), torch.bfloat16, 9), (NVFP4, torch.float32, 3)],
)
def test_no_linear_layer_is_enlarged(config, dtype, fewest_inputs):
    model = nn.ModuleList(nn.Linear(count, 8, dtype=dtype) for count in (fewest_inputs - 1, fewest_inputs))
    summary = quantize_(model, config)
    assert summary.quantized == ("1.weight",)
    assert summary.bytes_after < summary.bytes_before


def test_torchaos_quantize_makes_the_same_choices():
    model, x = network(), inputs()
    expected = quantized(model, MXConfig())(x)
    with pytest.warns(UserWarning, match=r"Conv2d.weight \((40, 2, 3, 3|32, 1, 1, 1)\) stays dense: packing would"):
        torchao.quantization.quantize_(model, MXConfig(), everything)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("config", [MXConfig(activation_dtype="int8"), NVFP4, Float8Config()], ids=str)
def test_saving_and_loading(config, tmp_path):
    model, x, file = quantized(network(), config), inputs(), io.BytesIO()
    with torch.no_grad():
        expected = model(x)
    mxquant.save(model, tmp_path / "model.safetensors")
    torch.save(model, file)
    file.seek(0)
    loaded, filled = network(), quantized(network(), config)
    mxquant.load(loaded, tmp_path / "model.safetensors")
    filled.load_state_dict(model.state_dict())
    for other in loaded, filled, torch.load(file, weights_only=False), copy.deepcopy(model):
        assert packed_names(other) == PICKED
        assert torch.equal(other(x), expected)


@pytest.mark.parametrize("forward", [MXConfig(), NVFP4, MXConfig(activation_dtype="fp4_e2m1")], ids=str)
@pytest.mark.parametrize("rank", [1, 2])
def test_what_was_trained_is_what_gets_packed(forward, rank):
    model, x, target = network(rank), inputs(rank), torch.randn(4, 16)
    assert quantize_(model, MXTrainingConfig(forward=forward), everything).quantized == PICKED
    optimizer, before, losses = torch.optim.Adam(model.parameters(), 3e-3), copy.deepcopy(model.state_dict()), []
    for _ in range(15):
        losses.append((model(x) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert not any(torch.equal(before[name], model.get_parameter(name)) for name in PICKED)
    trained = model(x)
    with torch.no_grad():
        evaluated = model(x)
    quantize_(model, forward, everything)
    assert type(model[2]) is type(model[0])
    assert torch.equal(model(x), evaluated)
    torch.testing.assert_close(trained, evaluated, rtol=0, atol=1e-3)


def test_training_gradients_are_those_of_the_rounded_operands():
    config, layer = MXConfig(activation_dtype="fp4_e2m1"), nn.Conv2d(40, 8, 3, stride=2)
    x = torch.randn(2, 40, 7, 7, requires_grad=True)
    rounded = [mxquant.fake_quantize(t, config, axis=1) for t in (x, layer.weight)]
    y = nn.functional.conv2d(*rounded, layer.bias, stride=2)
    expected = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
    quantize_(layer, MXTrainingConfig(forward=config), everything)
    actual = torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_compare_measures_each_convolution(rank):
    dense, x = network(rank), inputs(rank)
    model = quantized(dense, MXConfig())
    report = compare(dense, model, [x])
    layers = {layer.name: layer for layer in report.layers}
    assert tuple(layers) == PICKED
    assert sum(layer.share for layer in layers.values()) == pytest.approx(1)
    with torch.no_grad():
        for index in 2, 4, 6:
            exact, rounded = (each[index](dense[:index](x)) for each in (dense, model))
            error = float((rounded - exact).norm() / exact.norm())
            assert layers[f"{index}.weight"].output_error == pytest.approx(error, rel=1e-2)


@pytest.mark.parametrize(
    ("rank", "config"),
    [
        (1, MXConfig()),
        (2, NVFP4),
        (3, MXConfig(hadamard=True)),
        (2, Float8Config()),
        (1, MXConfig(activation_dtype="int8")),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 2, "padding": "same"},
        {"kernel_size": 2, "stride": 2, "padding": 1, "dilation": 2, "groups": 2},
    ],
    ids=["pointwise", "same", "grouped"],
)
@pytest.mark.filterwarnings("error:Not calibrated", "ignore:Using padding='same'")
def test_gptq_beats_plain_rounding_on_other_inputs(rank, config, options):
    conv = getattr(nn, f"Conv{rank}d")
    source, dense = conv(3, 80, 2).requires_grad_(False), conv(80, 16, **options)  # The source correlates the channels.
    calibration, x = (source(torch.randn(8, 3, *[{1: 200, 2: 15, 3: 8}[rank]] * rank)) for _ in range(2))
    model = copy.deepcopy(dense)
    assert not gptq_(model, config, [calibration], everything).uncalibrated
    calibrated, plain = ((each(x) - dense(x)).norm() for each in (model, quantized(dense, config)))
    assert calibrated < 0.7 * plain


class Branches(nn.Module):
    """Layers that read the same tensor, but different patches of it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv1d(32, 8, 3, padding=1), nn.Conv1d(32, 8, 1), nn.Linear(32, 8)])

    def forward(self, x):
        return self.layers[0](x) + self.layers[1](x) + self.layers[2](x.mT).mT


def test_gptq_calibrates_branches_separately_and_takes_unbatched_inputs():
    dense, mixing = Branches(), torch.randn(32, 4)
    model, x = copy.deepcopy(dense), mixing @ torch.randn(4, 300)
    assert not gptq_(model, MXConfig(), [mixing @ torch.randn(4, 600)], everything).uncalibrated
    assert (model(x) - dense(x)).norm() < 0.5 * (quantized(dense, MXConfig())(x) - dense(x)).norm()


def test_gptq_samples_the_patches_of_a_large_input(monkeypatch):
    monkeypatch.setattr("mxquant.accuracy.interception._MOST_PATCH_VALUES", 100_000)
    dense, x = nn.Conv1d(32, 8, 3), torch.randn(32, 4) @ torch.randn(2, 4, 5000)
    model, sizes, add = copy.deepcopy(dense), [], Statistics.add
    monkeypatch.setattr(Statistics, "add", lambda self, x, *args: (sizes.append(x.numel()), add(self, x, *args)))
    gptq_(model, MXConfig(), [x], everything)
    assert 50_000 < max(sizes) <= 200_000
    assert (model(x) - dense(x)).norm() < 0.5 * (quantized(dense, MXConfig())(x) - dense(x)).norm()


def test_choose_formats_covers_the_convolutions_that_a_filter_picks():
    dense, batches = network(), [inputs() for _ in range(2)]
    assert list(choose_formats(dense, batches, bits=6).fqn_to_config) == ["10"]
    model = copy.deepcopy(dense)
    summary = quantize_(model, choose_formats(dense, batches, bits=7.5, filter_fn=everything))
    assert summary.quantized == PICKED
    assert summary.bits_per_weight <= 7.5
    errors = [compare(dense, each, batches).output_error for each in (model, quantized(dense, NVFP4))]
    assert errors[0] < 0.7 * errors[1]


def small_whisper(transformers):
    sizes = dict(d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
    tokens = dict(vocab_size=64, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    config = transformers.WhisperConfig(
        **sizes, **tokens, encoder_ffn_dim=64, decoder_ffn_dim=64, max_source_positions=8
    )
    batch = {"input_features": torch.randn(1, 80, 16), "decoder_input_ids": torch.tensor([[1, 5]])}
    return transformers.WhisperForConditionalGeneration(config).eval(), batch, r"re:.*\.conv[12]"


def small_resnet(transformers):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 128], depths=[1, 1])
    batch = {"pixel_values": torch.randn(1, 3, 32, 32)}
    return transformers.ResNetForImageClassification(config).eval(), batch, r"re:.*\.convolution"


@pytest.mark.parametrize("build", [small_whisper, small_resnet])
def test_transformers_models_save_and_load(hf, oracle, build, tmp_path):
    model, batch, key = build(oracle("transformers"))
    recipe = FqnToConfig({key: MXConfig(), "_default": MXConfig()})
    model.save_pretrained(tmp_path / "dense")
    quantize_(model, recipe)
    assert any(model.get_parameter(name).dim() > 2 for name in packed_names(model))
    for format in "compressed-tensors", "gpt-oss", "gguf":
        with pytest.raises(ValueError, match="format='mxquant' can"):
            hf.save(model, tmp_path / "refused", format=format)
    hf.save(model, tmp_path / "packed")
    model.save_pretrained(tmp_path / "pretrained")
    for loaded in (
        hf.load(tmp_path / "packed"),
        hf.load(tmp_path / "dense", recipe),
        type(model).from_pretrained(tmp_path / "packed"),
        type(model).from_pretrained(tmp_path / "pretrained"),
        type(model).from_pretrained(tmp_path / "dense", quantization_config=recipe),
    ):
        assert packed_names(loaded) == packed_names(model)
        assert torch.equal(loaded(**batch).logits, model(**batch).logits)


def test_a_small_adapter_is_not_merged_away_in_a_convolution_that_was_packed_later(hf, oracle):
    peft = oracle("peft")
    model = peft.get_peft_model(network(), peft.LoraConfig(target_modules=["2"]))
    nn.init.normal_(model.base_model.model[2].lora_B["default"].weight, std=1e-3)
    quantize_(model, MXConfig(), lambda module, fqn: fqn.endswith("2.base_layer"))
    with pytest.raises(NotImplementedError, match="dequantize_"):
        model.merge_and_unload()


def test_lora_is_refused_on_a_packed_convolution(hf, oracle):
    peft = oracle("peft")
    with pytest.raises(TypeError, match="packed convolution"):
        peft.get_peft_model(quantized(network(), MXConfig()), peft.LoraConfig(target_modules=["2"]))
