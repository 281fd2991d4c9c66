"""`mxquant generate`: stream a model's answer to one prompt."""

import argparse
import sys
import time

from mxquant.cli.generator import TextGenerator


def run(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read().removeprefix("\ufeff").removesuffix("\n") if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    generator = TextGenerator(args)
    if not args.raw and generator.tokenizer.chat_template:
        prompt = [*generator.opening, {"role": "user", "content": prompt}]
    elif generator.opening:
        raise ValueError(
            f"--system needs a chat template, {'which --raw turns off' if args.raw else f'and {args.model} has none'}"
        )
    ids = generator.encode(prompt, "the prompt")
    generator.introduce()
    generator.answer(ids, generator.new_cache(), time.perf_counter())
