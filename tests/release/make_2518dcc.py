"""Wrote the files in 2518dcc/ with that release:  python tests/release/make_2518dcc.py tests/release/2518dcc

They hold what was new since 5a32b0d, and the documented surface. Like that release's files, they are NEVER made anew.
"""

import contextlib
import copy
import importlib
import json
import os
import sys
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import peft
import release_records as records
import torch
from make_5a32b0d import NVFP4, SMALL, expected, outputs, quantized, write_json
from release_records import X, describe_model, mlp
from safetensors.torch import save_file
from torchao.core.config import config_to_dict

import mxquant
from mxquant import MXConfig, MXTrainingConfig, choose_formats, compare, distill_, gptq_, hf, quantize_

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from gguf_models import TEXTS, build, byte_level
from tiny_models import logits, tiny

EXPERTS = dict(num_local_experts=2, num_experts_per_tok=2)  # Every expert runs, so no tie in routing can flip.


def small(kind="llama", **changes):
    return tiny(kind, torch.float32, **SMALL, **changes)


def record(name, model):
    expected[name], outputs[name] = describe_model(model), logits(model).float()


def make_objects():
    torch.manual_seed(0)
    dense, batches = mlp(), list(torch.randn(16, 8, 64))
    packed, fused = quantized(copy.deepcopy(dense), MXConfig()), quantized(small(), MXConfig())
    fuse_summary = hf.fuse_(fused)
    with torch.no_grad():
        fused(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True)
    report = compare(dense, packed, [X])
    objects = {
        "summary": [quantize_(copy.deepcopy(dense), MXConfig(scale_rounding="search"))],
        "gptq_summary": [gptq_(copy.deepcopy(dense), MXConfig(), [X])],
        "report": [report],
        "report_layer": [report.layers[0]],
        "distill_summary": [distill_(packed, dense, batches, steps=2)],
        "fuse_summary": [fuse_summary, hf.fuse_(dense)],
        "recipe": [choose_formats(dense, [X], bits=6)],
    }
    for name, values in objects.items():
        torch.save(values, f"{name}.pt")
        expected[name] = [{"fields": records.fields(value), "repr": repr(value)} for value in values]
    write_json("recipe.json", config_to_dict(objects["recipe"][0]))


def make_files():
    model = build("Llama", head=MXConfig(elem_dtype="int8"), num_hidden_layers=1, intermediate_size=64, config=None)
    quantize_(model, NVFP4, lambda _, fqn: fqn.endswith("down_proj"))
    quantize_(model, MXConfig())
    model.generation_config.update(do_sample=True, temperature=0.25)
    hf.save(model, "model.gguf", tokenizer=(tokenizer := byte_level()))
    record("model.gguf", hf.load("model.gguf"))
    outputs["model.gguf"] = outputs["model.gguf"][..., :32].contiguous()
    expected["gguf_tokens"] = tokenizer(TEXTS[0])["input_ids"]

    # Reading compressed-tensors joins experts that were stored one by one, so each keeps its own tensor scale.
    model = small("mixtral", **EXPERTS)
    experts = model.model.layers[0].mlp.experts
    for name in "gate_up_proj", "down_proj":
        matrices = [mxquant.MXTensor.from_hp(m * (1 + i), NVFP4) for i, m in enumerate(getattr(experts, name).detach())]
        setattr(experts, name, torch.nn.Parameter(torch.stack(matrices), requires_grad=False))
    quantize_(model, NVFP4)
    assert experts.down_proj.tensor_scale.unique().numel() == 2
    for format in "mxquant", "compressed-tensors":
        hf.save(model, name := f"nvfp4_experts_{format.replace('-', '_')}", format)
        record(name, hf.load(name))
    torch.save(model.state_dict(), "nvfp4_experts_state.pt")
    expected["nvfp4_experts_state"] = records.describe_state(model.state_dict())


def make_models(scratch):
    # Folders are opened by relative names, because a model keeps the name that it was loaded by.
    with contextlib.chdir(scratch):
        small().save_pretrained("llama")
        small("mixtral", **EXPERTS).save_pretrained("mixtral")
        models = {"hf_fused": hf.load("llama", MXConfig()), "hf_experts": hf.load("mixtral", NVFP4)}
        bases = [hf.load("llama", NVFP4), hf.load("llama", MXConfig()), hf.load("mixtral", MXConfig())]
    assert hf.fuse_(models["hf_fused"]).layers == 1
    models["training_nvfp4"] = quantized(small("mixtral", **EXPERTS), MXTrainingConfig(forward=NVFP4))

    quantize_(bases[0], MXConfig(elem_dtype="int8"), lambda _, fqn: fqn.endswith(("embed_tokens", "lm_head")))
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    lora._register_custom_module({torch.nn.Embedding: peft.tuners.lora.Embedding})
    models["peft_lora"] = peft.get_peft_model(bases[0], lora).eval()
    vera = peft.VeraConfig(r=2, target_modules=["q_proj"], init_weights=False)
    models["peft_vera"] = peft.get_peft_model(bases[1], vera).eval()
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    models["peft_experts"] = peft.get_peft_model(bases[2], lora).eval()
    for name, model in models.items():
        torch.save(model, f"{name}.pt")
        record(name, model)


def surface():
    """The names that the manual shows, the classes of results, the ops that exported programs call, and the flags."""
    names = {}
    for path in "mxquant", "mxquant.wire", "mxquant.comm", "mxquant.interop", "mxquant.hf":
        module = importlib.import_module(path)
        names[path] = {name: records.describe_name(getattr(module, name)) for name in module.__all__}
    results = [f"2518dcc/{name}" for name in ("summary", "gptq_summary", "distill_summary", "fuse_summary")]
    results += ["2518dcc/report", "2518dcc/report_layer", "5a32b0d/hook_state"]
    ops = sorted(name[9:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("mxquant::"))
    top = records.parser_of()
    commands = {name: records.describe_parser(records.parser_of(name)) for name in records.subparsers(top)}
    return {
        "names": names,
        "results": {name: records.result_members(f"../{name}.pt") for name in results},
        "ops": {name: str(getattr(torch.ops.mxquant, name).default._schema) for name in ops},
        "commands": {"": records.describe_parser(top), **commands},
    }


def main(folder):
    folder.mkdir(parents=True)  # It fails if the folder is there: frozen files are not overwritten.
    os.chdir(folder)  # Relative names keep this machine's paths out of the files.
    warnings.simplefilter("ignore")
    libraries = "mxquant", "torch", "torchao", "transformers", "peft"
    expected["versions"] = {name: metadata.version(name) for name in libraries}
    make_objects()
    make_files()
    with tempfile.TemporaryDirectory() as scratch:
        make_models(scratch)
    write_json("expected.json", json.loads(json.dumps(expected, default=repr)))
    save_file(outputs, "outputs.safetensors")
    write_json("surface.json", surface())


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
