"""The lines that `mxquant quantize` prints to show how its result is opened, with the weights still packed."""

import shlex
from pathlib import Path
from typing import Any

_TEXT, _IMAGES, _AUDIO = ("tokenizer",), ("image_processor",), ("feature_extractor",)
_INPUTS = {"input_ids": _TEXT, "pixel_values": _IMAGES, "input_values": _AUDIO, "input_features": _AUDIO}
_FILES = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json"),
    "image_processor": ("preprocessor_config.json", "processor_config.json"),
    "feature_extractor": ("preprocessor_config.json", "processor_config.json"),
}
# By a model's input and the end of its class's name: the task of its pipeline, and what else that pipeline needs.
_PIPELINES = {
    (_TEXT, "ForSequenceClassification"): ("text-classification", ()),
    (_TEXT, "ForTokenClassification"): ("token-classification", ()),
    (_TEXT, "ForMaskedLM"): ("fill-mask", ()),
    (_IMAGES, "ForImageClassification"): ("image-classification", ()),
    (_IMAGES, "ForObjectDetection"): ("object-detection", ()),
    (_IMAGES, "ForDepthEstimation"): ("depth-estimation", ()),
    (_AUDIO, "ForSequenceClassification"): ("audio-classification", ()),
    (_AUDIO, "ForAudioClassification"): ("audio-classification", ()),
    (_AUDIO, "ForCTC"): ("automatic-speech-recognition", _TEXT),
    (_AUDIO, "WhisperForConditionalGeneration"): ("automatic-speech-recognition", _TEXT),
}


def how_to_open(model: Any, saved: Any, trust_remote_code: bool) -> str:
    """Commands and Python for the checkpoint that `hf.save` summarized as `saved`. Each of their lines is indented."""
    sections = {
        "To run it:": _commands(model, saved, trust_remote_code),
        "To open it in Python, with its weights packed:": _python(model, saved, trust_remote_code),
    }
    lines = [line for title, some in sections.items() if some for line in (title, *(f"    {each}" for each in some))]
    if saved.format in ("compressed-tensors", "gpt-oss"):
        lines.append("Given only the path, transformers and its pipelines do not keep the weights packed.")
    return "\n".join(lines)


def _commands(model: Any, saved: Any, trust_remote_code: bool) -> list[str]:
    if not model.can_generate() or model.config.is_encoder_decoder:
        return []
    path = shlex.quote(f"./{saved.path}" if saved.path.startswith("-") else saved.path)
    trust = " --trust-remote-code" if trust_remote_code else ""
    commands = []
    if saved.format == "gguf" or _has(saved.path, "tokenizer"):
        commands.append(f"mxquant generate {path} 'Why is the sky blue?'{trust}")
    if saved.format == "gguf":
        commands.append(f"llama-cli -m {path}")
    elif saved.runs_in_vllm:
        commands.append(f"vllm serve {path}{trust}")
    return commands


def _python(model: Any, saved: Any, trust_remote_code: bool) -> list[str]:
    arguments = repr(saved.path) + (", trust_remote_code=True" if trust_remote_code else "")
    if saved.format == "mxquant" and Path(saved.path, "modules.json").is_file():
        imports = ["import mxquant.hf", "from sentence_transformers import SentenceTransformer"]
        return [*imports, f"model = SentenceTransformer({arguments})"]
    lines = ["from mxquant import hf", f"model = hf.load({arguments})"]
    given = _INPUTS.get(str(model.main_input_name))  # OneFormer has a list of names.
    for (inputs, suffix), (task, others) in _PIPELINES.items():
        fits = inputs == given and type(model).__name__.endswith(suffix)
        if fits and all(_has(saved.path, part) for part in inputs + others):
            parts = "".join(f", {part}={saved.path!r}" for part in inputs + others if part not in _AUDIO)
            lines.insert(1, f"from transformers import {'AutoFeatureExtractor, ' * (inputs == _AUDIO)}pipeline")
            if inputs == _AUDIO:  # Beside a loaded model, a pipeline cannot open this one by its path.
                lines.append(f"extractor = AutoFeatureExtractor.from_pretrained({saved.path!r})")
                parts += ", feature_extractor=extractor"
            lines.append(f"pipe = pipeline({task!r}, model{parts})")
    return lines


def _has(folder: str, part: str) -> bool:
    return any(Path(folder, file).is_file() for file in _FILES[part])
