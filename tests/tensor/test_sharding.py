"""Frozen MXTensors under DDP, FSDP2 and torch.distributed.checkpoint, on gloo ranks."""

import functools
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from distributed_models import NVFP4, Conv1D, adam, adapted, batch, gradient, network, run, sharded, trainable, whole
from helpers import assert_same_bits, assert_same_packed, relative_error
from ranks import of_all_ranks
from tiny_models import IDS, tiny
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from mxquant import Float8Config, MXConfig, MXTensor, MXTrainingConfig, dequantize_, quantize_

CONFIGS = [
    MXConfig(),
    MXConfig(elem_dtype="fp6_e2m3", hadamard=True, activation_dtype="int8"),
    NVFP4,
    Float8Config(),
    Float8Config(granularity="tensor"),
]


def assert_same_weights(state, model):
    for name, expected in model.state_dict().items():
        if isinstance(expected, MXTensor):
            assert_same_packed(whole(state[name]).packed, expected.packed)
        else:
            assert_same_bits(whole(state[name]), expected)


def check_lora_on_packed_shards(rank, folder):
    for config in CONFIGS:
        alone, model = adapted(config), sharded(adapted(config))
        for _ in range(2):
            assert relative_error(gradient(model, batch(0, rank)[0]), gradient(alone, batch(0)[0])) < 1e-4
        with torch.no_grad():
            assert_same_bits(model(batch(0)[0]), alone(batch(0)[0]))
        assert_same_weights(model.state_dict(), alone)
    assert_same_weights(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), alone)

    alone, model, x = adapted(MXConfig()), sharded(adapted(MXConfig())), batch(0)[0].requires_grad_()

    def recomputing(x):
        return checkpoint(model, x, use_reentrant=False)

    assert relative_error(gradient(model, x, recomputing), gradient(alone, x)) < 1e-5
    model = sharded(adapted(MXConfig()), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_same_bits(model(x), alone.bfloat16()(x.bfloat16()))


def check_a_tensor_scale_for_each_row(rank, folder):
    def build(seed=0):
        model = adapted(NVFP4, seed)
        for layer in model:
            t = layer.base.weight
            scales = t.tensor_scale * (0.5 + torch.rand(len(t.qdata), 1))
            t.data = MXTensor(t.qdata, t.scale, shape=t.shape, axis=t.axis, tensor_scale=scales)
        return model

    alone, x = build(), batch(0)[0]
    dcp.save(sharded(build()).state_dict(), checkpoint_id=folder / "rowwise")
    dcp.load((model := sharded(build(1))).state_dict(), checkpoint_id=folder / "rowwise")
    assert_same_bits(model(x), alone(x))
    assert_same_weights(model.state_dict(), alone)
    assert_same_weights(DistributedDataParallel(build(rank)).module.state_dict(), alone)


def check_a_transposed_weight_and_factories(rank, folder):
    layer, x = Conv1D(64, 8), torch.randn(3, 64)
    layer.weight = nn.Parameter(MXTensor.from_hp(layer.weight.t()).t(), requires_grad=False)
    expected, made = layer(x), []
    sharded(layer, []).register_forward_hook(lambda *_: made.append(layer.weight.new_zeros(2, 32)), prepend=True)
    made.append(torch.zeros_like(layer.weight).to_local())
    assert_same_bits(layer(x), expected)
    assert [type(t) for t in made] == [torch.Tensor] * 2


def check_ddp_broadcasts_packed_weights(rank, folder):
    for config in CONFIGS:
        alone, model = adapted(config), DistributedDataParallel(adapted(config, seed=rank))
        assert_same_weights(model.module.state_dict(), alone)
        assert relative_error(gradient(model, batch(0, rank)[0]), gradient(alone, batch(0)[0])) < 1e-4


def check_only_packed_bytes_travel_and_stay(rank, folder):
    model = nn.Sequential(nn.Linear(256, 128, bias=False), Conv1D(128, 64))
    quantize_(model, MXConfig())
    sizes = [layer.weight.nbytes for layer in model]
    assert sizes == [256 * 128 * 17 // 32, 128 * 64 * 17 // 32]
    seen, sent = [], []
    for layer in sharded(model):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer.weight), prepend=True)

    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    all_gather = getattr(dist, name)

    def counted(output, input, **options):
        sent.append(input.nbytes)
        return all_gather(output, input, **options)

    with mock.patch.object(dist, name, counted):
        model(torch.randn(3, 256))
    assert sent == [sizes[0] // 2, (sizes[1] + model[1].bias.numel() * 4) // 2]
    assert [layer.weight.to_local().nbytes for layer in model] == [size // 2 for size in sizes]
    assert [part.untyped_storage().size() for weight in seen for part in weight.packed[:2]] == [0] * 4


def loaded_from_meta(config, path):
    with torch.device("meta"):
        model = adapted(config)
    sharded(model).to_empty(device="cpu")
    dcp.load(model.state_dict(), checkpoint_id=path)
    return model


def check_checkpoints_reshard(rank, folder):
    x, _ = batch(0)
    for index, config in enumerate(CONFIGS):
        alone, path = adapted(config), folder / str(index)
        dcp.save(alone.state_dict(), checkpoint_id=path / "whole")
        model = loaded_from_meta(config, path / "whole")
        assert_same_bits(model(x), alone(x))
        dcp.async_save(model.state_dict(), checkpoint_id=path / "shards").result()
        dcp.load(state := adapted(config, 1).state_dict(), checkpoint_id=path / "shards")
        assert_same_weights(state, alone)
    dcp.load(state := adapted(None, 1).state_dict(), checkpoint_id=path / "shards")
    dequantize_(alone)
    assert_same_weights(state, alone)


def check_state_dicts_load(rank, folder):
    for config in CONFIGS:
        alone, model = adapted(config), sharded(adapted(config, 1))
        set_model_state_dict(model, alone.state_dict(), options=StateDictOptions(full_state_dict=True))
        (twin := sharded(adapted(config, 2))).load_state_dict(model.state_dict())
        assert_same_weights(twin.state_dict(), alone)


def check_state_dicts_from_rank_0(rank, folder):
    """The ways that docs/training.md gives, and the refusal that leads to them."""
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    model = sharded(adapted(MXConfig(), 1))
    set_model_state_dict(model, {} if rank else adapted(None).state_dict(), options=options)
    assert_same_weights(model.state_dict(), adapted(MXConfig()))

    model, shared = sharded(adapted(NVFP4, 1)), [None if rank else adapted(NVFP4).state_dict()]
    dist.broadcast_object_list(shared, src=0)
    with pytest.raises(NotImplementedError, match=r"broadcast_from_rank0=True.*broadcast_object_list"):
        dist.broadcast(shared[0]["0.base.weight"], src=0)
    set_model_state_dict(model, shared[0], options=StateDictOptions(full_state_dict=True))
    assert_same_weights(model.state_dict(), adapted(NVFP4))


def check_quantizing_while_loading(rank, folder):
    dcp.save(adapted(None).state_dict(), checkpoint_id=folder / "dense")
    assert_same_weights(loaded_from_meta(MXConfig(), folder / "dense").state_dict(), adapted(MXConfig()))

    # No rank sees enough of a weight to choose a scale for all of it.
    for config, index in (NVFP4, 0), (Float8Config(), 1):
        dcp.save(adapted(None)[index].state_dict(), checkpoint_id=folder / str(index))
        layer = sharded(adapted(config)[index], [])
        dcp.load(layer.state_dict(), checkpoint_id=folder / str(index))
        with pytest.raises(ValueError, match="disagree on the scale"):
            layer(torch.randn(3, layer.lora_A.in_features))


def check_refusals(rank, folder):
    quantize_(layer := nn.Linear(64, 8, bias=False), MXConfig())
    sharded(layer, []).requires_grad_()
    with pytest.raises(RuntimeError, match="not trainable"):
        layer(torch.randn(3, 64)).sum().backward()
        torch.optim.SGD(layer.parameters()).step()
    quantize_(layer := Conv1D(96, 8), MXConfig())
    with pytest.raises(NotImplementedError, match="cuts blocks of 32"):
        sharded(layer, [])
    quantize_(layer := nn.Linear(64, 8, bias=False), MXConfig())
    with pytest.raises(NotImplementedError, match="along dimension 0 only"):
        sharded(layer, [], shard_placement_fn=lambda _: Shard(1))(torch.randn(3, 64))
    with pytest.warns(UserWarning, match=r"(?s)no layer to train.*not a plain tensor \(DTensor\)"):
        quantize_(sharded(network(None)), MXTrainingConfig())


def check_replicas_of_shards(rank, folder):
    mesh, x = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard")), batch(0)[0]
    model = sharded(adapted(NVFP4), mesh=mesh)
    assert relative_error(gradient(model, x.chunk(4)[rank]), gradient(adapted(NVFP4), x)) < 1e-4


def check_compiled_layers(rank, folder):
    x, _ = batch(0, rank)
    for build in functools.partial(network, MXTrainingConfig()), functools.partial(adapted, MXConfig()):
        expected, model = gradient(sharded(build()), x), build()
        for layer in model[:2]:
            layer.compile(backend="aot_eager")
        assert relative_error(gradient(sharded(model), x), expected) < 1e-4


def check_peft_from_a_transformers_folder(rank, folder):
    """The recipe of docs/training.md: each rank reads its own rows of a dense file, and packs them."""
    import accelerate
    import peft
    import transformers

    def with_lora(model):
        quantize_(model, MXConfig())
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        torch.manual_seed(0)
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.lora_A.to_empty(device="cpu"), layer.lora_B.to_empty(device="cpu")
                layer.reset_lora_parameters("default", True)
        return model

    dense = tiny("llama", torch.float32, tie_word_embeddings=False)
    dense.save_pretrained(folder)
    dist.barrier()
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model, alone = with_lora(model), with_lora(dense)
    sharded(model, model.get_base_model().model.layers)

    empty = {name: value for name, value in model.state_dict().items() if value.is_meta}
    stored = {name.removeprefix("base_model.model.").replace(".base_layer", ""): empty[name] for name in empty}
    dcp.load(stored, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    model.load_state_dict(dict(zip(empty, stored.values(), strict=True)), strict=False, assign=True)
    assert_same_weights(model.state_dict(), alone)

    def losses(model, ids):
        optimizer = torch.optim.SGD(trainable(model), 0.3)
        for _ in range(4):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            yield sum(of_all_ranks(loss.item())) / 2

    expected = list(losses(alone, IDS))
    assert list(losses(model, IDS[rank, None])) == pytest.approx(expected, rel=1e-3) and expected[3] < expected[0] - 0.3


def check_accelerates_launcher(rank, folder):
    """Only rank 0's weights count. accelerate turns FSDP on for GPUs alone, so the test sets that state itself."""
    import accelerate
    import peft
    import transformers

    from mxquant import hf

    launcher = dict(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    launcher |= dict(FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP", FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")
    os.environ.update(launcher, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", FSDP_RESHARD_AFTER_FORWARD="true")
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP

    def prepare(model, *others, **options):
        accelerator.free_memory()
        accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(**options)
        return accelerator.prepare(model, *others)

    for config in CONFIGS:
        alone, model = adapted(config), adapted(config, seed=rank)
        model, _ = prepare(model, adam(model), auto_wrap_policy="no_wrap", ignored_modules=[model[3].base])
        assert_same_weights(model.state_dict(), alone)
        assert relative_error(gradient(model, batch(0, rank)[0]), gradient(alone, batch(0)[0])) < 1e-4

    def losses(model, optimizer, ids):
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            yield sum(of_all_ranks(loss.item())) / 2

    def with_lora(model, seed):
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        return model, torch.optim.SGD(trainable(model), 0.3)

    tiny("llama", torch.float32).save_pretrained(folder)
    dist.barrier()
    quantize_(dense := tiny("llama", torch.float32), NVFP4)
    expected = list(losses(*with_lora(dense, 0), IDS))
    quantize_(in_place := transformers.AutoModelForCausalLM.from_pretrained(folder), NVFP4)
    for base in in_place, hf.load(folder, NVFP4):
        model, optimizer = prepare(*with_lora(base, rank))
        assert isinstance(base.model.layers[0].mlp.up_proj.weight.to_local(), MXTensor)
        accelerator.save_state(folder / "state")
        assert list(losses(model, optimizer, IDS[rank, None])) == pytest.approx(expected, rel=1e-3)
    accelerator.load_state(folder / "state")
    assert list(losses(model, optimizer, IDS[rank, None])) == pytest.approx(expected, rel=1e-3)
    assert expected[2] < expected[0] - 0.2


@pytest.mark.processes
def test_two_ranks(tmp_path):
    run(
        2,
        tmp_path,
        check_lora_on_packed_shards,
        check_a_tensor_scale_for_each_row,
        check_a_transposed_weight_and_factories,
        check_ddp_broadcasts_packed_weights,
        check_only_packed_bytes_travel_and_stay,
        check_checkpoints_reshard,
        check_state_dicts_load,
        check_state_dicts_from_rank_0,
        check_quantizing_while_loading,
        check_refusals,
    )


@pytest.mark.slow
def test_two_ranks_with_compile_and_peft(oracle, tmp_path):
    oracle("peft"), oracle("accelerate")
    run(2, tmp_path, check_compiled_layers, check_peft_from_a_transformers_folder, check_accelerates_launcher)


@pytest.mark.slow
def test_four_ranks(tmp_path):
    run(4, tmp_path, check_replicas_of_shards)


@pytest.mark.filterwarnings("ignore:.*has no packed form")
def test_what_sharding_needs_does_not_show_outside_it():
    t = MXTensor.from_hp(torch.randn(40, 4), axis=0)
    dense = t.dequantize()
    assert torch.equal(t.view(-1) + 1, dense.view(-1) + 1)
    assert torch.equal(torch._utils._flatten_dense_tensors([t, t]), dense.flatten().repeat(2))
    assert not t.t().is_contiguous()
    with pytest.raises(ValueError, match="shares a scale"):
        t.narrow(0, 0, 5).fill_(100)
    assert torch.equal(t, dense)


def test_other_tensor_subclasses_flatten_as_before():
    with FakeTensorMode():
        tensors = [torch.empty(2, 3), torch.empty(4)]
        flat = torch._utils._flatten_dense_tensors(tensors)
        assert (flat.shape, flat.dtype) == ((10,), torch.float32)
        assert [t.shape for t in torch._utils._unflatten_dense_tensors(flat, tensors)] == [(2, 3), (4,)]


@pytest.mark.filterwarnings("ignore:.*has no packed form")
def test_new_zeros_and_padding_decode_as_zeros():
    for config in CONFIGS:
        for layer in adapted(config)[:3]:
            weight = layer.base.weight
            assert torch.equal(weight.new_zeros(5, 40).dequantize(), torch.zeros(5, 40))
            for t, pad in itertools.product((weight, weight[:0]), ((0, 0, 0, 3), (0, 3))):
                assert torch.equal(F.pad(t, pad).dequantize(), F.pad(t.dequantize(), pad))
    with pytest.raises(NotImplementedError, match="except with its own shape and strides"):
        weight.as_strided((2, 2), (2, 1))
