"""The files beside a checkpoint's weights. Each is copied to the saved model, written anew, or named as left behind."""

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from mxquant.checkpoint.records import errors_in, parse_json
from mxquant.checkpoint.records import field as json_field
from mxquant.hf.folder.location import Location

_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "normalizer.json", "chat_template.json", *_TEMPLATES),
)
_PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_MODULES = "modules.json"  # sentence-transformers' list of the steps after the model, each in a folder of its own
PIPELINE = (_MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
# Readers pick these up by name, so an earlier model's must not stay beside a new one.
STALE = (*TOKENIZER, *_PROCESSOR, *PIPELINE)

_BOOKKEEPING = (".git", ".gitattributes", ".cache", ".mxquant-*", "__pycache__")  # of tools, and no part of a model
# Hidden files, which may hold secrets, and what would pass off the result as another format or as a run to resume.
_NEVER_COPIED = (
    *(".*", "params.json", "recipe.yaml", "*quant*config.json", "adapter_config.json", "adapter_model.*"),
    *("trainer_state.json", "training_args.bin", "runs", "checkpoint-*", "optimizer.*", "scheduler.*", "scaler.pt"),
    "rng_state*",
)
_MODEL_COPIES = (  # the model's weights in another format, variant or split
    *("model.safetensors", "model.*.safetensors", "model-*-of-*", "model.bin", "*.index*.json", "consolidated*"),
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "openvino_model*"),
    *("*.tflite", "*.onnx*", "*.gguf", "*.ckpt*", "*.mlmodel", "*.nemo"),
)
WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.npz", "*.npy")
_DOCUMENTS = ("*.md", "*.txt", "licen[cs]e*", "notice*", "*.png", "*.jpg", "*.pdf")
_MOST_BYTES = 10**8  # of a file or a folder that no reader is known to need


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def matching(names: Iterable[str], patterns: Collection[str]) -> set[str]:
    return {name for name in names if _matches(name, patterns)}


def documents(names: Collection[str]) -> set[str]:
    """Those that only people read, such as the model card and the licence."""
    return matching(names, _DOCUMENTS) - matching(names, TOKENIZER)


@dataclass
class Companions:
    """A checkpoint's files besides the model's own, by their relative names."""

    location: Location
    copied: set[str] = field(default_factory=set)
    left: set[str] = field(default_factory=set)  # A folder that is left whole has one entry.
    pipeline: set[str] = field(default_factory=set)  # those of `copied` that sentence-transformers reads

    def leave(self, names: Iterable[str]) -> None:
        names = self.copied.intersection(names)
        self.copied -= names
        self.left |= names

    def leave_unavailable_groups(self) -> None:
        """Leave the whole tokenizer, or the whole pipeline, if one of its files cannot be read."""
        for group in matching(self.copied, TOKENIZER), self.pipeline & self.copied:
            if any(self.location.sizes[name] is None for name in group):
                self.leave(group)

    def fetch(self) -> dict[str, Path]:
        """The files to copy, downloaded if need be."""
        return {name: file for name in sorted(self.copied) if (file := self.location.find(name))}


def survey(location: Location, own: Collection[str], is_whole: bool = True) -> Companions:
    """Sort the files other than `own`. Unless the model `is_whole`, extra weights and pooling do not belong to it."""
    sizes, entries = location.sizes, defaultdict(list)
    for name in sizes.keys() - {*own, "config.json"}:
        entries[name.partition("/")[0]].append(name)
    model_bytes = sum(size or 0 for name, size in sizes.items() if "/" not in name and _matches(name, _MODEL_COPIES))
    result = Companions(location, pipeline=_pipeline_files(location, sizes))
    for entry, files in entries.items():
        if _matches(entry, _BOOKKEEPING):
            continue
        leaves, size = [PurePosixPath(name).name for name in files], sum(sizes[name] or 0 for name in files)
        has_weights = bool(matching(leaves, WEIGHTS))
        if result.pipeline.issuperset(files):
            is_copied = is_whole
        elif _matches(entry, _NEVER_COPIED):
            is_copied = False
        elif "tokenizer" in entry:
            is_copied = True
        elif matching(leaves, _MODEL_COPIES) or (has_weights and not is_whole):
            is_copied = False
        else:  # Weights of about the model's size are probably a copy of it.
            is_copied = size <= max(_MOST_BYTES, model_bytes // 2 if has_weights else 0)
        (result.copied if is_copied else result.left).update(files if is_copied else [entry])
    # Offline, or behind a broken link. The tokenizer and the pooling stay in `copied`, so that fetching them raises.
    needed = result.pipeline | matching(result.copied, ("tokenizer.json", "tokenizer_config.json", *_TEMPLATES))
    result.leave(name for name in result.copied - needed if sizes[name] is None)
    result.leave([name for name in result.copied if PurePosixPath(name).name.startswith(".")])
    return result


def _pipeline_files(location: Location, sizes: dict[str, int | None]) -> set[str]:
    if sizes.get(_MODULES) is None or (file := location.find(_MODULES)) is None:
        return {_MODULES} & sizes.keys()
    with errors_in(file):
        steps = {json_field(step, "path", str) for step in parse_json(file.read_bytes(), list)}
    folders = tuple(f"{PurePosixPath(step)}/" for step in steps)
    return {name for name in sizes if _matches(name, PIPELINE) or name.startswith(folders)}


def expect_tokenizer(location: Location) -> None:
    """Raise if the Hub is out of reach, and its cache cannot say whether a text model has these files."""
    for name in () if location.is_local else ("tokenizer_config.json", "chat_template.jinja"):
        location.find(name, is_expected="preprocessor_config.json" not in location.sizes)


def fetch_tokenizer(location: Location) -> None:
    """Download whatever a tokenizer may read. transformers would take a failed download for an absent file."""
    expect_tokenizer(location)
    files = survey(location, (), is_whole=False)
    files.leave(documents(files.copied))
    files.fetch()
