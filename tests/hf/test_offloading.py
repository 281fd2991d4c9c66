"""accelerate's offloading, and diffusers' models. The CPU stands in for the accelerator."""

import pytest
import torch
from helpers import relative_error, with_lora
from tiny_models import logits, packed, snapshot, tiny

import mxquant
from mxquant import Float8Config, MXConfig, MXTensor, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)
SECOND_LAYER = {"model.layers.1": "disk"} | dict.fromkeys(
    ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
)


def everything(module, name):
    return True


@pytest.fixture(scope="module")
def accelerate(oracle):
    return oracle("accelerate")


def assert_offloaded(model, expected, hf, folder):
    """It gives the same outputs twice, its weights are off the device in between, and it saves whole."""
    for _ in range(2):
        assert torch.equal(logits(model), logits(expected))
        assert any(weight.is_meta for weight in packed(model).values())
    assert not any(weight.requires_grad for weight in packed(model).values())
    hf.save(model, folder, "mxquant")
    loaded = hf.load(folder)
    assert snapshot(loaded) == snapshot(expected) and packed(loaded).keys() == packed(expected).keys()


@pytest.mark.parametrize("kind, config", [("llama", NVFP4), ("gpt2", Float8Config()), ("mixtral", MXConfig())])
def test_cpu_offload(hf, accelerate, tmp_path, kind, config):
    model, expected = tiny(kind), tiny(kind)
    quantize_(model, config), quantize_(expected, config)
    assert_offloaded(accelerate.cpu_offload(model), expected, hf, tmp_path)
    with pytest.raises(ValueError, match="remove_hook_from_submodules"):
        mxquant.dequantize_(model)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert snapshot(model) == snapshot(expected)


def test_only_tied_weights_have_one_address(accelerate):
    quantize_(model := tiny(), MXConfig(), everything)
    addresses = {name: weight.data_ptr() for name, weight in packed(model).items()}
    assert len(set(addresses.values())) == 15 and model.lm_head.weight.detach().data_ptr() in addresses.values()
    expected = logits(model)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_disk_offload_is_refused_with_a_way_round(accelerate, tmp_path, dtype):
    quantize_(model := tiny(dtype=dtype), NVFP4)
    expected = logits(model)
    with pytest.raises(NotImplementedError, match="MXTensor does not support"):
        accelerate.disk_offload(model, tmp_path)
    torch.save(model.state_dict(), tmp_path / "file")
    accelerate.cpu_offload(model, state_dict=torch.load(tmp_path / "file", mmap=True))
    assert torch.equal(logits(model), expected)


def test_dense_values_cannot_fill_a_packed_parameter(accelerate):
    quantize_(model := tiny(), MXConfig())
    with pytest.raises(TypeError, match="load dense weights before quantizing"):
        logits(accelerate.cpu_offload(model, state_dict=tiny().state_dict()))


@pytest.mark.parametrize(
    "loader, stored, kind, device_map",
    [
        ("hf.load", "dense", "llama", {"": "disk"}),
        ("hf.load", "dense", "mixtral", {"": "disk"}),
        ("hf.load", "compressed-tensors", "llama", SECOND_LAYER),
        ("hf.load", "mxquant", "llama", {"": "disk"}),
        ("hf.load", "mxquant", "mixtral", {"": "disk"}),
        ("from_pretrained", "dense", "llama", SECOND_LAYER),
        ("from_pretrained", "mxquant", "llama", {"": "disk"}),
    ],
)
def test_a_device_map_with_disk(hf, tmp_path, loader, stored, kind, device_map):
    expected, folder = tiny(kind), tmp_path / "model"
    filter_fn = everything if kind == "llama" and device_map != SECOND_LAYER else None  # which packs the tied head
    expected.save_pretrained(folder)
    quantize_(expected, NVFP4, filter_fn)
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    if stored != "dense":
        hf.save(expected, folder, stored)
    elif loader == "hf.load":
        options |= {"config": NVFP4, "filter_fn": filter_fn}
    else:
        options["quantization_config"] = NVFP4
    model = (hf.load if loader == "hf.load" else type(expected).from_pretrained)(folder, use_kernels=False, **options)
    assert_offloaded(model, expected, hf, tmp_path / "again")
    name, weight = list(packed(expected).items())[-1]
    assert (tmp_path / "offload" / f"{name}.safetensors").stat().st_size < weight.nbytes + 200


def test_an_automatic_device_map_counts_packed_sizes(hf, tmp_path):
    quantize_(model := tiny(num_hidden_layers=4), MXConfig())  # 91 kB, or 308 kB dense
    hf.save(model, tmp_path / "model")
    for limit, offloads in (150_000, False), (70_000, True):
        loaded = hf.load(tmp_path / "model", device_map="auto", max_memory={"cpu": limit}, offload_folder=tmp_path)
        assert any(weight.is_meta for weight in loaded.parameters()) == offloads
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.filterwarnings("ignore:merging into")
def test_an_offloaded_model_merges_as_another_does(accelerate, oracle):
    quantize_(model := tiny(), MXConfig()), quantize_(expected := tiny(), MXConfig())
    model, expected = (with_lora(oracle("peft"), each, init_lora_weights=False) for each in (model, expected))
    assert torch.equal(logits(accelerate.cpu_offload(model).merge_and_unload()), logits(expected.merge_and_unload()))


@pytest.fixture(params=["flux", "unet"])
def diffusion(request, oracle):
    """A packed diffusers model, and a function that runs such a model."""
    diffusers = oracle("diffusers")
    inputs = {"encoder_hidden_states": torch.randn(1, 5, 32), "timestep": torch.ones(1)}
    if request.param == "flux":
        sizes = dict.fromkeys(["in_channels", "attention_head_dim", "joint_attention_dim", "pooled_projection_dim"], 32)
        counts = dict.fromkeys(["num_layers", "num_single_layers", "num_attention_heads"], 1)
        model = diffusers.FluxTransformer2DModel(**sizes, **counts, axes_dims_rope=(8, 12, 12))
        inputs |= {"hidden_states": torch.randn(1, 4, 32), "pooled_projections": torch.randn(1, 32)}
        inputs |= {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(5, 3)}
    else:
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
        model = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=32, **blocks)
        inputs["sample"] = torch.randn(1, 4, 8, 8)
    quantize_(model.eval(), MXConfig(elem_dtype="int8"))
    return model, torch.no_grad()(lambda model: model(**inputs).sample)


@pytest.mark.slow
def test_diffusers_fuses_saves_and_reloads(diffusion, oracle, tmp_path):
    model, run = diffusion
    base = run(model)
    model.add_adapter(oracle("peft").LoraConfig(target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    wanted, before = run(model), snapshot(model)
    with pytest.warns(UserWarning, match="merging into") as caught:
        model.fuse_lora()
    assert len(caught) == 1 and relative_error(run(model), wanted) < 0.1 * relative_error(base, wanted)
    model.unfuse_lora()
    assert snapshot(model) == before
    with pytest.warns(UserWarning, match="merging into"):
        model.fuse_lora(lora_scale=0.5)
    model.unload_lora()

    with pytest.raises(TypeError, match=r"mxquant\.save"):
        model.save_pretrained(tmp_path / "refused")
    model.save_pretrained(tmp_path / "folder", safe_serialization=False)
    loaded = type(model).from_pretrained(tmp_path / "folder", use_safetensors=False)
    assert snapshot(loaded) == snapshot(model) and torch.equal(run(loaded), run(model))
    mxquant.save(model, tmp_path / "file")
    with torch.device("meta"):
        loaded = type(model).from_config(model.config).eval()
    mxquant.load(loaded, tmp_path / "file")
    assert torch.equal(run(loaded), run(model))


@pytest.mark.slow
@pytest.mark.parametrize("diffusion", ["unet"], indirect=True)
def test_a_diffusers_pipeline_loads_a_lora_saves_and_offloads(diffusion, oracle, tmp_path):
    diffusers, peft, unet = oracle("diffusers"), oracle("peft"), diffusion[0]
    unused = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = {"vae": diffusers.AutoencoderKL(), "unet": unet, "scheduler": scheduler, **unused}
    pipe = diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)
    inputs = {"prompt_embeds": torch.randn(1, 5, 32), "latents": torch.randn(1, 4, 8, 8), "height": 8, "width": 8}

    def run(pipe):
        return pipe(**inputs, num_inference_steps=2, guidance_scale=1, output_type="latent").images

    donor = type(unet).from_config(unet.config)
    donor.add_adapter(peft.LoraConfig(target_modules=["to_v", "to_out.0"], init_lora_weights=False))
    base = run(pipe)
    pipe.load_lora_weights({f"unet.{name}": value for name, value in peft.get_peft_model_state_dict(donor).items()})
    wanted = run(pipe)
    with pytest.warns(UserWarning, match="merging into"):
        pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert relative_error(run(pipe), wanted) < 0.1 * relative_error(base, wanted)

    pipe.save_pretrained(tmp_path, safe_serialization=False)
    loaded = type(pipe).from_pretrained(tmp_path, use_safetensors=False, **unused)
    assert snapshot(loaded.unet) == snapshot(unet) and packed(loaded.unet)
    loaded.enable_model_cpu_offload(device="cpu")  # The sequential kind fails on "cpu:0", for dense models too.
    assert torch.equal(run(loaded), run(pipe))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sequential", "model", "group"])
def test_diffusers_offloads(diffusion, accelerate, tmp_path, how):
    model, run = diffusion
    expected, state, cpu = run(model), snapshot(model), torch.device("cpu")
    if how == "group":
        model.enable_group_offload(cpu, cpu, offload_type="leaf_level")
    else:  # what a pipeline's enable_sequential_cpu_offload and enable_model_cpu_offload call
        (accelerate.cpu_offload if how == "sequential" else accelerate.cpu_offload_with_hook)(model, cpu)
    assert torch.equal(run(model), expected) and torch.equal(run(model), expected)
    mxquant.save(model, tmp_path / "file")
    mxquant.load(loaded := type(model).from_config(model.config), tmp_path / "file")
    assert snapshot(loaded) == state


@pytest.mark.slow
def test_diffusers_finds_the_parts_that_it_moves_on_a_stream(oracle):
    target, source = (MXTensor.from_hp(torch.randn(4, 32), round_scales_to_power_of_2=False) for _ in range(2))
    oracle("diffusers.hooks.group_offloading")._restore_torchao_tensor(target, source)
    assert torch.equal(target, source)
