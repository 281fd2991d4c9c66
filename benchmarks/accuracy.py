"""What each way of quantizing costs a language model, on prose, code and chat that calibration never saw.

    python benchmarks/accuracy.py --text wikitext2-valid.txt [--chart docs/accuracy.png] [-- "gguf --bits 5" Q4_K ...]

Our rows are "folder" or "gguf" and options of `mxquant quantize`, which calibrates on text that the model writes.
llama.cpp's formats get an importance matrix from the same text, and a Q8_0 head. The prose is the second half of
--text, the code is from Python's standard library, and the chat is the dense model's answers to QUESTIONS.
Results are kept in build/, so the table and the chart also show the rows of earlier runs.
"""

import argparse
import json
import sysconfig
import tempfile
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
import transformers
from _command import mxquant
from _peer_formats import by_ggml, by_nf4, by_torchao, importance_matrix

from mxquant import hf
from mxquant.hf.workflow import SourceModel, tokens
from mxquant.hf.workflow.text import read_text
from mxquant.quantize import model_bytes, plan

BUILD = Path(__file__).resolve().parents[1] / "build"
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
OURS = ["folder", "gguf", "gguf --distill", "gguf --size 103MB", "folder --size 100MB"]
GGML = ("IQ4_NL", "Q5_0", "Q4_0", "Q4_K", "IQ4_XS")
ROUNDED = {"torchao MXFP4": by_torchao, "NF4": by_nf4}


def cached(name, make):
    """Tensors that take long to make, and are the same in every run."""
    if not (file := BUILD / f"{name.rpartition('/')[2]}.pt").exists():
        BUILD.mkdir(exist_ok=True)
        torch.save(make(), file)
    return torch.load(file, mmap=True)


def calibration_batches(model, count):
    """The text that `mxquant quantize` has this model write."""
    return cached(f"{model}-text-{count}", lambda: SourceModel(model).batches(None, count, batch_tokens=2048))


def peer(name, model):
    """The model with the values of a peer's format, and a Q8_0 head as llama.cpp would give it; and its size."""
    dense, rounded = hf.load(model), hf.load(model, dtype="float32").requires_grad_(False)
    size, count = model_bytes(dense), tokens.calibration_count(dense)
    if name in GGML:
        importance = cached(f"{model}-importance", lambda: importance_matrix(dense, calibration_batches(model, count)))
    heads = {rounded.get_input_embeddings().weight, rounded.get_output_embeddings().weight}
    for fqn, weight in *((target.fqn, target.weight) for target in plan(rounded).targets), *((None, w) for w in heads):
        if fqn is None:
            values, bits = by_ggml("Q8_0", weight)
        else:
            values, bits = by_ggml(name, weight, importance[fqn]) if name in GGML else ROUNDED[name](weight)
        weight.copy_(values)
        size -= weight.numel() * (16 - bits) / 8
    return rounded, {"bytes": size}


def ours(name, model):
    kind, *options = name.split()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "model.gguf" if kind == "gguf" else "model")
        seconds, peak = mxquant("quantize", model, out, *options)
        size = sum(file.stat().st_size for file in [*out.glob("*.safetensors")] or [out])
        config = {} if kind == "gguf" else json.loads((out / "config.json").read_text())["quantization_config"]
        row = {"file": size, "seconds": seconds, "peak": peak, "portable": config.get("quant_method") != "mxquant"}
        weights = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(out).tensors) if kind == "gguf" else size
        return hf.load(out, dtype="float32"), row | {"bytes": weights}


def prose_and_code(model, path, windows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    code = "\n".join(read_text(Path(sysconfig.get_path("stdlib"), name)).content for name in CODE)
    prose = read_text(path).halves()[1].content
    return [tokens.windows(text, tokenizer, windows, tokens.WINDOW) for text in (prose, code)]


@torch.no_grad()
def scored_texts(model, path, windows):
    """For each kind of text, its token ids and the dense model's log probabilities, in float16 to save space."""
    dense, tokenizer = hf.load(model, dtype="float32"), transformers.AutoTokenizer.from_pretrained(model)
    texts = prose_and_code(model, path, windows)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = dense.generate(**prompts, max_new_tokens=64, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    starts, width = (prompts["attention_mask"] == 0).sum(1), prompts["input_ids"].shape[1]
    ends = width + (answers[:, width:] != tokenizer.pad_token_id).sum(1)
    texts.append([row[None, start:end] for row, start, end in zip(answers, starts, ends, strict=True)])
    return [[(ids, dense(ids).logits[0].log_softmax(-1).half()) for ids in text] for text in texts]


@torch.no_grad()
def divergences(model, text):
    """For each window, KL(dense || model) summed over its tokens, and their number."""
    for ids, dense in text:
        total = 0.0
        for wanted, got in zip(dense.split(16), model(ids, use_cache=False).logits[0].split(16), strict=True):
            wanted = wanted.float().log_softmax(-1)
            total += float(F.kl_div(got.log_softmax(-1), wanted, reduction="sum", log_target=True))
        yield total, len(dense)


def print_table(results):
    print("| | Weights, MB | File, MB | KL on prose | on code | on chat | Seconds | Peak GB |\n|" + "---|" * 8)
    for name, row in results.items():
        file = f"{row['file'] / 1e6:.1f}" if "file" in row else ""
        costs = f"{row['seconds']:.0f} | {row['peak'] / 1e9:.1f}" if "peak" in row else " | "
        print(f"| {name} | {row['bytes'] / 1e6:.1f} | {file} | {' | '.join(f'{x:.4f}' for x in row['kl'])} | {costs} |")


def draw(results, title, path):
    import matplotlib.pyplot as plt

    styles = {
        True: {"color": "#d9480f", "marker": "o", "label": "mxquant, read by llama.cpp or vLLM"},
        False: {
            "color": "#d9480f",
            "marker": "o",
            "markerfacecolor": "white",
            "label": "mxquant, read by mxquant only",
        },
        None: {"color": "#495057", "marker": "s", "label": "llama.cpp, with an importance matrix"},
    }
    shown = {name: row for name, row in results.items() if max(row["kl"]) < 0.2}  # The others are not calibrated.
    figure, axes = plt.subplots(1, 3, figsize=(12, 4.4), sharey=True, layout="constrained")
    for number, (axis, kind) in enumerate(zip(axes, ("Prose", "Code", "Chat"), strict=True)):
        for portable, style in styles.items():
            rows = {name: row for name, row in shown.items() if row.get("portable") == portable}
            points = {name: (row["bytes"] / 1e6, row["kl"][number]) for name, row in rows.items()}
            if points:
                axis.plot(*zip(*points.values(), strict=True), linestyle="", **style)
            for name, point in points.items():
                label = {"gguf": "GGUF default", "folder": "folder default,\nwith a dense head"}.get(name, name)
                axis.annotate(label.replace("gguf", "GGUF"), point, (7, 0), textcoords="offset points", fontsize=8,
                              color=style["color"], va="center")  # fmt: skip
        axis.set(yscale="log", xlabel="Weights, MB", title=kind)
        axis.set_xlim(right=axis.get_xlim()[1] * 1.1)
        axis.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 3, 5)))
        axis.yaxis.set_major_formatter("{x:g}")
        axis.minorticks_off()
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("KL divergence (log scale; lower is better)")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3, fontsize=9)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[*GGML[:2], *OURS], help="after --: peers' names, or quoted options")
    parser.add_argument("--text", required=True, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=24, help="of 512 tokens, scored for prose and for code")
    parser.add_argument("--chart", type=Path, help="where to draw KL against size")
    parser.add_argument("--redraw", action="store_true", help="measure nothing, and show the rows of earlier runs")
    args = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    title = args.model.rpartition("/")[2]
    kept = BUILD / f"accuracy-{title}-{args.windows}.json"
    texts = cached(f"{title}-dense-{args.windows}", lambda: scored_texts(args.model, args.text, args.windows))
    results = json.loads(kept.read_text()) if kept.exists() else {}
    for name in [] if args.redraw else args.rows:
        model, row = (peer if name in (*GGML, *ROUNDED) else ours)(name, args.model)
        row["windows"] = [list(divergences(model, text)) for text in texts]
        row["kl"] = [sum(total for total, _ in some) / sum(count for _, count in some) for some in row["windows"]]
        results[name] = row
        kept.write_text(json.dumps(results))
        del model
    print(f"{title}, torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_table(results)
    if args.chart:
        draw(results, title, args.chart)


if __name__ == "__main__":
    main()
