"""The files beside a model that a quantized copy needs too: its tokenizer, pooling, code, licence and so on."""

import fnmatch
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.hf.folder.location import Location

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "normalizer.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_MODULES = "modules.json"  # sentence-transformers' list of the steps after the model, each in a folder of its own
_PIPELINE = (_MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
# Readers pick these up by name, so an earlier model's must not stay beside a new one.
STALE = (*_TOKENIZER, *_PIPELINE, "additional_chat_templates/*.jinja")

# What is written anew, or would pass off the result as the dense model, another format or a run to resume.
_SUPERSEDED = (
    *(".*", "__pycache__", "config.json", "generation_config.json", "*.index*.json", "params.json", "recipe.yaml"),
    *("*quant*config.json", "adapter_*", "trainer_state.json", "training_args.bin", "runs"),
    *("optimizer.*", "scheduler.*", "scaler.pt", "rng_state*"),
)
_WEIGHTS = (
    *("*.safetensors", "*model*.bin", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx*", "*.gguf", "*.ckpt*"),
    *("consolidated*", "*.mlmodel", "*.nemo"),
)
_DOCUMENTS = ("*.md", "*.txt", "licen[cs]e*", "notice*", "*.png", "*.jpg", "*.pdf")
_MOST_BYTES = 10**8  # of a file or a folder that no reader is known to need


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def copy_all(source: Location, staged: Path, destination: Path) -> list[str]:
    """Copy what belongs beside the model. Returns the other folders and files, which the user may want to know of."""
    sizes, entries = source.sizes(), defaultdict(list)
    for name in sizes:
        entries[name.partition("/")[0]].append(name)
    names, left = {*_TOKENIZER, *_pipeline_files(source)}, []
    for entry, files in sorted(entries.items()):
        is_folder = files != [entry]
        if names.issuperset(files) or _matches(entry, _SUPERSEDED) or (not is_folder and _matches(entry, _WEIGHTS)):
            continue
        has_weights = any(_matches(PurePosixPath(name).name, _WEIGHTS) for name in files)
        if "tokenizer" not in entry and (has_weights or sum(sizes[name] for name in files) > _MOST_BYTES):
            left.append(entry)
        else:  # The user's own model card is never replaced.
            names.update(name for name in files if not (_matches(name, _DOCUMENTS) and (destination / name).exists()))
    _copy(source, names, staged)
    return left


def copy_pipeline(source: Location, staged: Path, destination: Path) -> None:
    """Copy sentence-transformers' pooling and limits, unless the destination has its own."""
    if not (destination / _MODULES).exists():
        _copy(source, _pipeline_files(source), staged)


def _pipeline_files(source: Location) -> list[str]:
    if (file := source.find(_MODULES)) is None:
        return []
    with errors_in(file):
        steps = {field(step, "path", str) for step in parse_json(file.read_bytes(), list)}
    folders = tuple(f"{PurePosixPath(step)}/" for step in steps)
    return [name for name in source.sizes() if _matches(name, _PIPELINE) or name.startswith(folders)]


def _copy(source: Location, names: Iterable[str], staged: Path) -> None:
    for name in sorted(names):
        if file := source.find(name):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staged / name)
