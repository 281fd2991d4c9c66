"""How much of a LoRA fine-tune survives each way of merging it into packed weights.

    python benchmarks/merging.py --text wikitext2-valid.txt

For each format, one short adapter is trained on the first half of the text. Each merge is scored on the second half.
"""

import argparse
import copy
import dataclasses
from pathlib import Path

import peft
import torch
import transformers
from _timing import print_table, quiet_transformers

from mxquant import MXConfig, hf
from mxquant.config import quantize_weight

CONFIGS = {"MXFP4": MXConfig(), "NVFP4": MXConfig(round_scales_to_power_of_2=False)}
WINDOW = 128


def spread_windows(ids, count):
    windows = ids.unfold(0, WINDOW, WINDOW)
    if len(windows) < count:
        raise SystemExit(f"half of the text has {len(ids)} tokens, and {count * WINDOW} are needed")
    return windows[torch.linspace(0, len(windows) - 1, count).long()]


def train(model, windows, rate):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for ids in windows[torch.randperm(len(windows))].split(1):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def cast_again(model, config):
    """Merge as one would without mxquant's support: add each update to the dense values, and quantize the sum."""
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            merged = layer.weight.dequantize() + layer.get_delta_weight("default")
            layer.base_layer.weight = torch.nn.Parameter(quantize_weight(merged, config), requires_grad=False)
    return model.unload()


def merges(config):
    rule = "even" if config.round_scales_to_power_of_2 else None  # under which a small change moves no scale
    stochastic = dataclasses.replace(config, stochastic_casting=True, scale_rounding=rule)
    return {
        "no adapter": lambda model: model.unload(),
        "unmerged": lambda model: model,
        "add, and round to nearest": lambda model: cast_again(model, config),
        "add, and round stochastically": lambda model: cast_again(model, stochastic),
        "**`merge_and_unload`**": lambda model: model.merge_and_unload(),
    }


@torch.no_grad()
def compare(config, tuned, ids):
    """For each merge: the perplexity, the share of the adapter's gain that it keeps, and its KL from unmerged."""
    expected, base_loss, cells = tuned(ids, labels=ids), None, {}
    log_p = expected.logits.flatten(0, 1).log_softmax(-1)
    for label, merge in merges(config).items():
        output = merge(copy.deepcopy(tuned))(ids, labels=ids)
        base_loss = base_loss or output.loss
        kept = (base_loss - output.loss) / (base_loss - expected.loss)
        log_q = output.logits.flatten(0, 1).log_softmax(-1)
        kl = torch.nn.functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        cells[label] = [f"{output.loss.exp():.2f}", f"{kept:.0%}", f"{kl:.3f}"]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30, help=f"of {WINDOW} tokens each")
    parser.add_argument("--rate", type=float, default=1e-3, help="the learning rate")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens, to score")
    args = parser.parse_args()

    quiet_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(Path(args.text).read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    first, second = ids.chunk(2)
    seen, unseen = spread_windows(first, args.steps), spread_windows(second, args.windows)
    header, rows = ["Merge"], {}
    for name, config in CONFIGS.items():
        header += [f"{name}: perplexity", "Gain kept", "KL"]
        tuned = train(hf.load(args.model, config, dtype=torch.float32), seen, args.rate)
        for label, cells in compare(config, tuned, unseen).items():
            rows.setdefault(label, [label]).extend(cells)
    print_table(header, rows.values(), "merging")


if __name__ == "__main__":
    main()
