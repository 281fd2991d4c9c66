"""NVIDIA's NVFP4 recipe, against the same recipe written with torchao's casts."""

import copy
import io
import itertools

import pytest
import torch
from helpers import relative_error
from ranks import of_all_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from mxquant import CustomFormat, MXTensor, NVFP4TrainingConfig, fake_quantize, quantize_

TILES = CustomFormat("e2m1", (16, 16), "e4m3")


def switched(model, **options):
    quantize_(model := copy.deepcopy(model), NVFP4TrainingConfig(**options))
    return model


def products(layer, x, grad, call=None):
    """The output, and the gradients of the input and of each parameter."""
    out = (call or layer)(x := x.detach().requires_grad_())
    layer.zero_grad()
    out.backward(grad)
    return out.detach(), x.grad, *(p.grad for p in layer.parameters())


@pytest.fixture
def nvfp4(oracle):
    module = oracle("torchao.prototype.mx_formats.nvfp4_tensor")

    def rounded(x):
        scale = module.per_tensor_amax_to_scale(x.abs().max())
        return module.NVFP4Tensor.to_nvfp4(x.contiguous(), per_tensor_scale=scale).dequantize(torch.float32)

    return rounded


@pytest.mark.parametrize("tiled, hadamard, transposed", itertools.product([False, True], repeat=3))
def test_the_three_products_are_the_recipe_s(oracle, nvfp4, tiled, hadamard, transposed):
    dense = oracle("transformers.pytorch_utils").Conv1D(48, 32) if transposed else nn.Linear(32, 48)
    x, grad, weight = (
        torch.randn(64, 32),
        torch.randn(64, 48),
        (dense.weight.T if transposed else dense.weight).detach(),
    )
    layer = switched(dense, tiled_weights=tiled, hadamard=hadamard, stochastic_casting=False)

    def tiles(w):  # Each tile becomes 16 blocks that all hold its maximum, and another 15 values of it.
        flat = w.unflatten(0, (-1, 16)).unflatten(2, (-1, 16)).transpose(1, 2).reshape(-1, 256, 1)
        blocks = torch.cat([flat, flat.abs().amax(1, keepdim=True).expand(-1, 256, 15)], 2)
        return nvfp4(blocks.view(-1, 16))[:, 0].view(3, 2, 16, 16).transpose(1, 2).reshape(48, 32)

    matrix = torch.tensor([[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])
    signs = torch.tensor([1.0 if 0x79B9 >> i & 1 else -1.0 for i in range(16)])
    rotation = torch.block_diag(*[signs[:, None] * matrix] * 4) if hadamard else torch.eye(64)
    grad_weight = nvfp4(grad.T @ rotation) @ nvfp4(x.T @ rotation).T
    expected = (
        nvfp4(x) @ (tiles(weight) if tiled else nvfp4(weight)).T + dense.bias,
        nvfp4(grad) @ (tiles(weight) if tiled else nvfp4(weight.T).T),
        grad_weight.T if transposed else grad_weight,
        grad.sum(0),
    )
    torch.testing.assert_close(products(layer, x, grad), expected, rtol=1e-4, atol=1e-4)


def test_both_passes_see_the_same_weights_only_with_tiles():
    dense, eye = nn.Linear(40, 40, bias=False), torch.eye(40)
    for tiled in False, True:
        out, grad_x, _ = products(switched(dense, tiled_weights=tiled, stochastic_casting=False), eye, eye)
        assert torch.allclose(out.T, grad_x, atol=1e-6) == tiled


def test_only_gradients_are_rounded_at_random_and_without_bias(backend, device):
    dense, x, grad = nn.Linear(20, 24).to(device), torch.randn(18, 20).to(device), torch.randn(18, 24).to(device)
    layer, count = switched(dense, hadamard=False), 100
    outs, *gradients, _ = map(torch.stack, zip(*(products(layer, x, grad) for _ in range(count)), strict=True))
    assert (outs == outs[0]).all()
    limits = grad @ fake_quantize(dense.weight, TILES), grad.T @ fake_quantize(x, "nvfp4", axis=0)
    for draws, limit in zip(gradients, limits, strict=True):
        assert (
            relative_error(draws.mean(0), limit.detach()) < 1.4 * relative_error(draws[0], limit.detach()) / count**0.5
        )


@pytest.mark.parametrize("shape", [(5,), (0, 5), (1, 5), (3, 7, 37)])
def test_any_shape(shape):
    dense, x = nn.Linear(shape[-1], 19), torch.randn(shape)
    grad = torch.randn(*shape[:-1], 19)
    for actual, exact in zip(products(switched(dense), x, grad), products(dense, x, grad), strict=True):
        assert actual.shape == exact.shape and (actual - exact).norm() <= 0.35 * exact.norm()


def test_autocast_and_half_precision_round_the_result_only():
    dense, x, grad = nn.Linear(32, 16).bfloat16(), torch.randn(16, 32).bfloat16(), torch.randn(16, 16).bfloat16()
    layer = switched(dense, stochastic_casting=False)
    half = products(layer, x, grad)
    wide = products(layer := copy.deepcopy(layer).float(), x.float(), grad.float())
    with torch.autocast("cpu", torch.bfloat16):
        mixed = products(layer, x, grad)
    for results in half, mixed:
        assert all(torch.equal(a.bfloat16(), b.bfloat16()) for a, b in zip(results[:3], wide, strict=False))


@pytest.mark.parametrize(
    "how", ["reentrant", "checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_checkpointing_and_compiling_change_no_noise(how):
    model = switched(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 32)))
    if how in ("reentrant", "checkpoint"):
        call = lambda x: checkpoint(model, x, use_reentrant=how == "reentrant")  # noqa: E731
    else:
        call = torch.compile(model, fullgraph=True, backend=how)
    for rows in 20, 33:
        x, grad, results = torch.randn(rows, 32), torch.randn(rows, 32), []
        for each in call, None:
            torch.manual_seed(1)
            results.append(products(model, x, grad, each))
        torch.testing.assert_close(*results)


def test_evaluation_sees_the_forward_pass_of_training():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)  # Its fast path skips its layers.
    dense, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 6, 32)
    model, padding = switched(dense), torch.arange(6) >= torch.tensor([[6], [4]])
    trained = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert relative_error(model.eval()(x, src_key_padding_mask=padding), trained) < 1e-4
    assert relative_error(dense(x, src_key_padding_mask=padding), trained) > 1e-2


def test_evaluation_rounds_after_torchaos_quantize_too(oracle):
    model, x = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), torch.randn(2, 6, 32)
    oracle("torchao.quantization").quantize_(model, NVFP4TrainingConfig())
    trained = model(x)
    with torch.no_grad():
        assert relative_error(model.eval()(x), trained) < 1e-4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_nested_tensors_that_torchaos_quantize_leaves_on_are_refused(oracle):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    oracle("torchao.quantization").quantize_(model, NVFP4TrainingConfig())
    with torch.no_grad(), pytest.raises(TypeError, match="use_nested_tensor=False"):
        model(torch.randn(2, 6, 32), src_key_padding_mask=torch.arange(6) >= torch.tensor([[6], [4]]))


def test_a_switched_model_is_stored_and_packed_like_any_other(oracle):
    model, x = switched(nn.Sequential(nn.Linear(32, 8)), hadamard=False), torch.randn(4, 32)
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))
    assert "NVFP4TrainingConfig(tiled_weights=True, hadamard=False" in repr(model)
    expected = model(x)
    oracle("torchao.quantization").quantize_(model, NVFP4TrainingConfig(tiled_weights=False))
    assert not torch.equal(model(x), expected)
    quantize_(model, "nvfp4")
    assert type(model[0]) is nn.Linear and isinstance(model[0].weight, MXTensor)
    assert not model[0]._forward_pre_hooks  # hf.fuse_ would leave a layer with a hook unfused.
    quantize_(loaded := torch.load(io.BytesIO(file.getvalue()), weights_only=False), "nvfp4")
    assert not loaded[0]._forward_pre_hooks


def test_bad_arguments():
    with pytest.raises(ValueError, match="tiled_weights=16 is not supported; use False or True"):
        NVFP4TrainingConfig(tiled_weights=16)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        switched(nn.Linear(32, 8))(torch.randn(4, 31))


def check_wrappers(rank, size):
    dense = nn.Sequential(nn.Linear(40, 48), nn.ReLU(), nn.Linear(48, 24))  # A shard of 24 rows cuts a tile.
    x, grad = torch.randn(size, 20, 40)[rank], torch.randn(size, 20, 24)[rank]

    def gradients(model, x=x, grad=grad):
        torch.manual_seed(1)
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in products(model, x, grad)[2:]]

    def sharded(model):
        for module in model[0], model[2], model:
            fully_shard(module)
        return model

    def everything(model):
        model[0].compile(backend="aot_eager")
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))
        return sharded(model)

    expected = [sum(of_all_ranks(each)) / size for each in gradients(switched(dense))]
    for wrap in DistributedDataParallel, sharded, everything:
        torch.testing.assert_close(gradients(wrap(switched(dense))), expected)
    on_equal_data = gradients(switched(dense), of_all_ranks(x)[0], of_all_ranks(grad)[0])
    assert not torch.equal(*of_all_ranks(on_equal_data[0]))


@pytest.mark.processes
def test_ddp_and_fsdp_average_the_ranks_own_gradients_which_have_their_own_noise():
    run_ranks(check_wrappers, 2)
