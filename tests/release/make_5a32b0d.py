"""Wrote the files in 5a32b0d/ with that release:  python tests/release/make_5a32b0d.py tests/release/5a32b0d

They stand for what users have on their disks, so they are NEVER to be made anew. If a test of them fails, fix the
package. This script is kept to show what they hold.
"""

import contextlib
import copy
import functools
import json
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for ranks and tiny_models

import release_records as records
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from release_records import X, describe_model, describe_state, mlp
from safetensors.torch import save_file
from tiny_models import logits, tiny
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from mxquant import Float8Config, MXConfig, MXTrainingConfig, comm, compare, gptq_, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)
SMALL = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)

expected = {}  # becomes expected.json
outputs = {}  # becomes outputs.safetensors


def write_json(name, record):
    text = json.dumps(record, indent=1)
    # Each list of plain values goes on one line.
    text = re.sub(r"\[\n[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    Path(name).write_text(text + "\n")


def quantized(model, config):
    quantize_(model, config)
    return model


def mixed_mlp():
    torch.manual_seed(0)
    model = mlp()
    for layer, config in zip(model[::2], (MXConfig(), NVFP4, Float8Config()), strict=True):
        quantize_(layer, config)
    return model


def make_objects():
    """Configs, summaries, a report and codecs: a list of instances in each file."""
    from torchao.core.config import config_to_dict

    torch.manual_seed(0)
    dense = nn.Sequential(*mlp(), nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 1), nn.Flatten())
    summary = quantize_(packed := copy.deepcopy(dense), MXConfig())
    context = comm.MXCodec().create_context()
    comm.MXCodec().padded_size(X, [64, 40], 0, context)
    comm.MXCodec().encode(X, context)
    configs = {
        "mx_config": [
            MXConfig(),
            NVFP4,
            MXConfig(elem_dtype="fp6_e3m2", block_size=64, scale_rounding="ceil", activation_dtype="int8"),
            MXConfig(elem_dtype=torch.float8_e4m3fn, stochastic_casting=True, hadamard=True),
        ],
        "float8_config": [
            Float8Config(),
            Float8Config(
                elem_dtype="fp8_e5m2", granularity="tensor", round_scales_to_power_of_2=True, quantize_activations=True
            ),
        ],
        "training_config": [
            MXTrainingConfig(),
            MXTrainingConfig(elem_dtype="fp8_e4m3", stochastic_casting=False, hadamard=False, forward=NVFP4),
        ],
    }
    objects = {
        **configs,
        "summary": [summary],
        "gptq_summary": [gptq_(copy.deepcopy(dense), MXConfig(), [X])],
        "training_summary": [quantize_(copy.deepcopy(dense), MXTrainingConfig())],
        "report": [compare(dense, packed, [X])],
        "codecs": [
            comm.MXCodec(),
            comm.MXCodec("fp8_e4m3", 64, stochastic_casting=True),
            comm.Int8Codec(64),
            comm.Fp8Codec(),
            comm.Fp8Codec(16, forward=False),
            comm.CastCodec(torch.bfloat16),
            comm.CastCodec(torch.float16, loss_scale=4),
        ],
        "context": [comm.QuantizationContext(), context],
    }
    for name, values in objects.items():
        torch.save(values, f"{name}.pt")
        expected[name] = [{"fields": records.fields(value), "repr": repr(value)} for value in values]
    expected["encoded"] = [records.encoded(codec) for codec in objects["codecs"]]
    write_json("configs.json", {name: list(map(config_to_dict, values)) for name, values in configs.items()})


def make_plain_models():
    model = mixed_mlp()
    torch.save(model, "packed_model.pt")
    expected["packed_model"], outputs["packed_model"] = describe_model(model), model(X).detach()
    dcp.save(model.state_dict(), checkpoint_id="dcp_whole", no_dist=True)

    # The first program holds MXTensors; the second holds their parts, and calls torch.ops.mxquant.
    program = torch.export.export(model, (X,))
    for name, stored in ("exported", program), ("exported_ops", program.run_decompositions()):
        for node in stored.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
        torch.export.save(stored, f"{name}.pt2")

    # Nearest rounding without a rotation draws no random numbers, so the gradient can be recorded.
    model = quantized(mlp(), MXTrainingConfig(stochastic_casting=False, hadamard=False, forward=MXConfig()))
    torch.save(model, "training_model.pt")
    (output := model(X)).backward(X[:, :8])
    expected["training_model"] = describe_model(model)
    outputs["training_model"], outputs["training_gradient"] = output.detach(), model[4].weight.grad


def make_on_ranks(folder, rank, size):
    os.chdir(folder)
    model = DistributedDataParallel(nn.Linear(64, 3))
    state = comm.register_ddp_hook(model, comm.MXCodec())
    records.ddp_step(model, rank)
    torch.save(state.state_dict(), f"hook_residuals_{rank}.pt")
    if rank == 0:
        torch.save(state, "hook_state.pt")
        torch.save(model, "ddp_model.pt")
    record = {"residuals": describe_state(state.state_dict()), "next_gradients": records.ddp_step(model, rank)}
    write_json(f"hook_{rank}.json", record)

    model, mesh = mixed_mlp(), init_device_mesh("cpu", (size,))
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    dcp.save(model.state_dict(), checkpoint_id="dcp_sharded")


def make_transformers_models(scratch):
    import peft
    import transformers

    from mxquant import hf

    def small(kind="llama", dtype=torch.float32, **changes):
        return tiny(kind, dtype, **SMALL, **changes)

    def record(name, model):
        expected[name], outputs[name] = describe_model(model), logits(model).float()

    experts = dict(num_local_experts=2, num_experts_per_tok=2)  # Every expert runs, so no tie in routing can flip.
    folders = {
        "compressed_tensors_mxfp4": (small(), MXConfig(), "compressed-tensors"),
        "compressed_tensors_nvfp4": (small(), NVFP4, "compressed-tensors"),
        "compressed_tensors_fp8": (small(), Float8Config(), "compressed-tensors"),
        "mxquant_folder": (small(), MXConfig(elem_dtype="fp6_e2m3", hadamard=True), "mxquant"),
    }
    for name, (model, config, format) in folders.items():
        hf.save(quantized(model, config), name, format)
    model = small("gpt_oss", **experts)
    quantize_(model, MXConfig(), lambda module, fqn: fqn.endswith("experts"))
    hf.save(model, "gpt_oss_folder", "gpt-oss")
    quantized(small(), NVFP4).save_pretrained("save_pretrained_folder")
    for name in *folders, "gpt_oss_folder", "save_pretrained_folder":
        record(name, hf.load(name))

    # Folders are opened by relative names, because a model keeps the name that it was loaded by.
    with contextlib.chdir(scratch):
        small().save_pretrained("llama")
        small("mixtral", **experts).save_pretrained("mixtral")
        models = {
            "hf_in_place": quantized(small(), MXConfig()),
            "hf_loaded": hf.load("llama", NVFP4),
            # transformers fuses experts as it loads them, and the model keeps those conversions.
            "hf_loaded_experts": hf.load("mixtral", MXConfig()),
        }
        base = hf.load("llama", MXConfig())
    models["hf_from_pretrained"] = transformers.LlamaForCausalLM.from_pretrained("mxquant_folder", use_kernels=False)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    models["peft_model"] = peft.get_peft_model(base, lora).eval()
    for name, model in models.items():
        torch.save(model, f"{name}.pt")
        record(name, model)


def main(folder):
    folder.mkdir(parents=True)  # It fails if the folder is there: frozen files are not overwritten.
    os.chdir(folder)  # Relative names keep this machine's paths out of the files.
    libraries = "mxquant", "torch", "torchao", "transformers", "peft"
    expected["versions"] = {name: metadata.version(name) for name in libraries}
    make_objects()
    make_plain_models()
    run_ranks(functools.partial(make_on_ranks, folder), 2)
    with tempfile.TemporaryDirectory() as scratch:
        make_transformers_models(scratch)
    write_json("expected.json", expected)
    save_file(outputs, "outputs.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
