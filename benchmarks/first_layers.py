"""The default against Q4_K with an importance matrix, with only a wide model's first layers quantized.

    python benchmarks/first_layers.py --text wikitext2-valid.txt

This takes minutes where `accuracy.py --model` takes most of an hour on two cores. To save time, a small model with the
same tokenizer writes the calibration text, and all models run in bfloat16. Both formats have 4.5 bits and a dense head.
"""

import argparse

import torch
import transformers
from _peer_formats import by_ggml, importance_matrix
from _timing import print_table
from accuracy import calibration_batches, kl, prose_and_code

from mxquant import gptq_, hf
from mxquant.accuracy.budget import NVFP4
from mxquant.hf.workflow import tokens


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--windows", type=int, default=2, help="of 512 tokens, scored for prose and for code")
    args = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    model = hf.load(args.model, dtype="bfloat16")
    windows = prose_and_code(args.model, args.text, args.windows)
    texts = [[(ids, model(ids).logits) for ids in some] for some in windows]
    batches, layers = calibration_batches(args.writer, tokens.calibration_count(model)), model.model.layers

    def score(name, weights):
        for fqn, values in weights.items():
            model.get_submodule(fqn.removesuffix(".weight")).weight = torch.nn.Parameter(values.bfloat16())
        model.model.layers = layers
        return [name, *(kl(model, text) for text in texts)]

    def rows():
        model.model.layers = layers[: args.layers]
        importance = importance_matrix(model, batches)
        dense = {fqn: model.get_parameter(fqn) for fqn in importance}
        gptq_(model.model, NVFP4, batches)
        yield score("NVFP4, calibrated", {fqn: model.get_parameter(fqn).dequantize() for fqn in dense})
        yield score("Q4_K, importance matrix", {fqn: by_ggml("Q4_K", dense[fqn], importance[fqn])[0] for fqn in dense})

    print_table([f"The first {args.layers} layers", "KL on prose", "on code"], rows())


if __name__ == "__main__":
    main()
