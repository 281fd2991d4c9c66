"""What each way of quantizing costs a language model, on prose, code and chat that calibration never saw.

    python benchmarks/accuracy.py --text wikitext2-valid.txt [--chart docs/accuracy.png] [-- "--bits 5" NF4 ...]

Our rows are options of `mxquant quantize`, which calibrates on text that the model writes itself. The prose is
the second half of the text, the code is from Python's standard library, and the chat is the dense model's answers to
QUESTIONS. Results are kept in build/, so the table and the chart also show the rows of earlier runs.
"""

import argparse
import json
import sysconfig
import tempfile
from pathlib import Path

import gguf
import torch
import transformers
from _command import mxquant

from mxquant import hf
from mxquant.accuracy.batches import as_batches
from mxquant.accuracy.outputs import OutputError
from mxquant.hf.workflow import tokens
from mxquant.hf.workflow.text import read_text
from mxquant.quantize import model_bytes, plan

CODE = ("argparse.py", "difflib.py", "heapq.py", "shutil.py", "statistics.py", "tarfile.py")
QUESTIONS = (
    "What is 12 + 15?",
    "What is the capital of Australia?",
    "How do vaccines work?",
    "Write a function that reverses a string.",
    "Suggest a name for a bakery, and explain it.",
    "Translate 'good morning' into Spanish.",
    "List four planets of the solar system.",
    "How do I boil an egg?",
)
SIZES = [f"--size {size}MB" for size in (80, 90, 100, 110)]
OURS = ["", "--nvfp4", "--nvfp4 --scale-rounding search", "--gptq", "--gptq --distill", *SIZES, "--size 100MB --gptq"]


def by_torchao(weight):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32).dequantize(weight.dtype), 4.25


def by_nf4(weight):
    """bitsandbytes' format as torchao has it: blocks of 64, with 8-bit scales in groups of 64."""
    from torchao.quantization import to_nf4

    return to_nf4(weight, 64, 64).get_original_weight(), 4.133


def by_gguf(name):
    def rounded(weight):
        kind = gguf.GGMLQuantizationType[name]
        data = gguf.quantize(weight.numpy(), kind)
        return torch.from_numpy(gguf.dequantize(data, kind)), 8 * data.nbytes / weight.numel()

    return rounded


PEERS = {"torchao MXFP4": by_torchao, "NF4": by_nf4, "Q4_0": by_gguf("Q4_0"), "Q5_0": by_gguf("Q5_0")}


def peer(name, model):
    """The model with the values of a peer's format, and a Q8_0 head as llama.cpp would give it; and its size."""
    rounded, size = hf.load(model, dtype="float32").requires_grad_(False), model_bytes(hf.load(model))
    heads = {rounded.get_input_embeddings().weight, rounded.get_output_embeddings().weight}
    for weight in *(target.weight for target in plan(rounded).targets), *heads:
        values, bits = (by_gguf("Q8_0") if weight in heads else PEERS[name])(weight)
        weight.copy_(values)
        size -= weight.numel() * (16 - bits) / 8
    return rounded, {"bytes": size}


def ours(options, model):
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = mxquant("quantize", model, folder, *options.split())
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        return hf.load(folder, dtype="float32"), {"bytes": size, "seconds": seconds, "peak": peak}


@torch.no_grad()
def scored_texts(model, path, windows):
    """For each kind of text, its batches and the dense model's outputs."""
    dense, tokenizer = hf.load(model, dtype="float32"), transformers.AutoTokenizer.from_pretrained(model)
    code = "\n".join(read_text(Path(sysconfig.get_path("stdlib"), name)).content for name in CODE)
    texts = [
        tokens.windows(text, tokenizer, windows, tokens.WINDOW) for text in (read_text(path).halves()[1].content, code)
    ]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = dense.generate(**prompts, max_new_tokens=64, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    starts, width = (prompts["attention_mask"] == 0).sum(1), prompts["input_ids"].shape[1]
    ends = width + (answers[:, width:] != tokenizer.pad_token_id).sum(1)
    texts.append([row[None, start:end] for row, start, end in zip(answers, starts, ends, strict=True)])
    return [[(batch, {"logits": batch.run(dense).logits}) for batch in as_batches(text, dense)] for text in texts]


@torch.no_grad()
def kl(model, text):
    error = OutputError(model)
    for batch, expected in text:
        error.add(batch, expected, batch.run(model))
    return error.kl


def label(name):
    return name if name in PEERS else f"`{name}`" if name else "no option (MXFP4)"


def print_table(results):
    print("| | MB | KL on prose | on code | on chat | Seconds | Peak GB |\n|---|---|---|---|---|---|---|")
    for name, row in results.items():
        costs = f"{row['seconds']:.0f} | {row['peak'] / 1e9:.1f}" if "peak" in row else " | "
        print(f"| {label(name)} | {row['bytes'] / 1e6:.1f} | {' | '.join(f'{x:.3f}' for x in row['kl'])} | {costs} |")


def draw(results, title, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), sharey=True, layout="constrained")
    for number, (axis, kind) in enumerate(zip(axes, ("Prose", "Code", "Chat"), strict=True)):
        points = {name: (row["bytes"] / 1e6, row["kl"][number]) for name, row in results.items()}
        axis.plot(*zip(*map(points.get, SIZES), strict=True), "o-", color="#d9480f", label="mxquant --size")
        axis.plot(*points["--size 100MB --gptq"], "*", color="#d9480f", markersize=11, label="with --gptq")
        for name in PEERS:
            axis.plot(*points[name], "s", color="#868e96")
            axis.annotate(name, points[name], (-5 if name == "NF4" else 5, 0), textcoords="offset points", fontsize=8,
                          va="center", ha="right" if name == "NF4" else "left")  # fmt: skip
        axis.set(yscale="log", xlabel="MB", title=kind)
        axis.set_yticks(ticks := [0.01, 0.02, 0.05, 0.1, 0.2, 0.5], map(str, ticks))
        axis.minorticks_off()
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("KL divergence from the dense model")
    axes[0].legend(frameon=False, loc="upper right", fontsize=8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[*PEERS, *OURS], help="after --: peers' names, or quoted options")
    parser.add_argument("--text", required=True, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, scored for prose and for code")
    parser.add_argument("--chart", type=Path, help="where to draw KL against size, which needs the default rows")
    args = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    title = args.model.rpartition("/")[2]
    kept = Path(__file__).resolve().parents[1] / "build" / f"accuracy-{title}-{args.windows}.json"
    kept.parent.mkdir(exist_ok=True)
    results = json.loads(kept.read_text()) if kept.exists() else {}
    texts = scored_texts(args.model, args.text, args.windows)
    for name in args.rows:
        model, row = (peer if name in PEERS else ours)(name, args.model)
        results[name] = row | {"kl": [kl(model, text) for text in texts]}
        kept.write_text(json.dumps(results))
    print(f"{title}, torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_table(results)
    if args.chart:
        draw(results, title, args.chart)


if __name__ == "__main__":
    main()
