"""`hf.load`. We open and check the files; transformers builds the model and takes one tensor at a time from us."""

import dataclasses
import functools
import os
import warnings
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from mxquant._messages import listing
from mxquant.checkpoint.records import any_error_in, errors_in
from mxquant.formats import same_encoding
from mxquant.hf.folder import config as model_config
from mxquant.hf.folder import source
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.limits import ConstructionBudget, check_parameters
from mxquant.hf.folder.location import HUB_OPTIONS, Location
from mxquant.hf.folder.recognition import refuse_undecoded
from mxquant.hf.formats import open_checkpoint
from mxquant.hf.models.packing import Packer
from mxquant.hf.models.plugin import LoadPlan
from mxquant.hf.models.sharding import take_over_sharding
from mxquant.quantize import FilterFn
from mxquant.quantize.recipes import ConfigOrRecipe, Rules
from mxquant.quantize.swapping import has_packed_weights
from mxquant.tensor import packed_only


def load_empty(checkpoint: Checkpoint, dtype: Any, trust_remote_code: bool) -> Any:
    """The dense model on the meta device, checked against the checkpoint. No weight is read."""
    checkpoint.location.refuse_adapter()
    model_class, options = model_config.build(checkpoint, {"trust_remote_code": trust_remote_code})
    config = options["config"]
    dtype = (config.dtype or checkpoint.dtype) if dtype == "auto" else dtype
    with any_error_in(checkpoint.config_file), ConstructionBudget(checkpoint.limits.tensors), torch.device("meta"):
        model = model_class._from_config(config, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        checkpoint.limits.check_buffers(model)
    copy = dataclasses.replace(checkpoint, tensors=dict(checkpoint.tensors))
    _arrange_and_check(copy, model, get_model_conversion_mapping(model), strict=True)
    return model


def _arrange_and_check(checkpoint: Checkpoint, model: Any, conversions: list[Any], strict: bool) -> list[Any]:
    """Fit the checkpoint's tensors to the empty model, and return the conversions that are still needed."""
    with errors_in(checkpoint.file):
        conversions = checkpoint.arrange(checkpoint.tensors, model, conversions)
    refuse_undecoded(checkpoint.tensors, model, conversions)
    if strict:
        checkpoint.check_fits(model, conversions)
    else:
        with errors_in(checkpoint.config_file):
            check_parameters(model, checkpoint.limits.values)
    return conversions


def _from_pretrained(model_class: Any, checkpoint: Checkpoint, make_packer: Any, strict: bool, options: Any) -> Any:
    """The model and transformers' loading info."""
    budget = ConstructionBudget(checkpoint.limits.tensors)

    def inspect(model: Any, conversions: list[Any]) -> list[Any]:
        checkpoint.limits.check_buffers(model)
        budget.built = True
        return _arrange_and_check(checkpoint, model, conversions, strict)

    try:
        # transformers reads and converts on this thread, because it takes a LoadPlan for quantization on the fly.
        with budget, packed_only() as refusals:
            model, info = model_class.from_pretrained(
                None,
                state_dict=checkpoint.tensors,  # `inspect` rearranges these in place, before any is read
                quantization_config=LoadPlan(checkpoint.tensors, inspect, make_packer),
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the error can name the file
                **options,
            )
    except Exception as error:
        if refusals:
            raise ValueError(
                f"{checkpoint.file} has packed weights that cannot stay packed in a {model_class.__name__}, for which "
                f"transformers casts, joins or rearranges them by {refusals[0]}. They need a dtype of float32, "
                "bfloat16 or float16, and those that are joined need one format"
            ) from error
        if budget.built or isinstance(error, ImportError | OSError):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        source = f"these arguments and {checkpoint.config_file}"
        raise ValueError(f"cannot build a {model_class.__name__} from {source}: {cause}") from error
    if strict and info["mismatched_keys"]:
        name, found, wanted = min(info["mismatched_keys"])
        raise ValueError(f"{checkpoint.file}: {name} comes to shape {list(found)}, but the model needs {list(wanted)}")
    if strict and info["missing_keys"]:
        raise checkpoint.missing_weights_error(info["missing_keys"])
    return model, info


def _finish_generation(model: Any, location: Location, trust_remote_code: bool) -> None:
    """What `from_pretrained` does for generation only when it is given a name."""
    # Without this mark, save_pretrained refuses settings that the checkpoint came with, such as top_p without sampling.
    model.generation_config._original_object_hash = hash(model.generation_config)
    if trust_remote_code and not location.is_file and location.find("custom_generate/generate.py"):
        generate = model.load_custom_generate(location.name, trust_remote_code=True, **location.options)
        model.generate = functools.partial(generate, model=model)


def load(
    name_or_folder: str | os.PathLike[str],
    config: ConfigOrRecipe | None = None,
    *,
    filter_fn: FilterFn | None = None,
    **kwargs: Any,
) -> Any:
    """A transformers model of the class that its config.json names, with packed weights kept packed.

    Weights come from safetensors, or from `pytorch_model.bin` with `weights_only=True` and no bound on memory. Headers
    and shapes are checked before any weight is read, except for weights that transformers fuses or splits. A folder
    with a PEFT adapter is refused: merge it first, or load it onto the packed base from a folder of its own.

    A revision on the Hub is looked up once, and every file comes from that commit, including those that a later save
    copies. If the Hub cannot be reached, its cache is used. Files with tensors that transformers did not load stay
    open until the model is freed, for that save.

    transformers refuses `half()` and `float()` on the result, so use `to(dtype)`. With a `distributed_config`, each
    rank loads the whole packed model and keeps its shard; `fsdp_size` and `pp_size` work, and `tp_size` and `ep_size`
    are refused, since they would cut through blocks.

    Args:
        name_or_folder: a model on the Hub or on disk: dense, or packed by mxquant, compressed-tensors, ModelOpt, Quark
            or MLX, or as gpt-oss is. Or the path of a GGUF file.
        config: a format's name, a config or a recipe, as for `quantize_`. Each weight is quantized as it is read, so
            the dense model is never in memory.
        filter_fn: as for `quantize_`. It sees the model before its weights are read.
        **kwargs: as for `from_pretrained`. No remote code runs without `trust_remote_code=True`.

    Returns:
        The model in eval mode; with `output_loading_info=True`, the model and transformers' loading info.

    Raises:
        TypeError: `config` is not one of mxquant's, or a keyword such as `quantization_config` conflicts with it.
        ValueError: a file is damaged, uses an unknown scheme, disagrees with config.json, or is a PEFT adapter. The
            message names it.
        OSError: the model, its config.json or one of its shards cannot be found, or a download failed.
    """
    if config is None and filter_fn is not None:
        raise TypeError("filter_fn picks the weights that a config applies to; pass one, such as MXConfig()")
    for key in "quantization_config", "state_dict", "gguf_file", "adapter_kwargs":
        if key in kwargs:
            raise TypeError(f"hf.load takes no {key}; pass an mxquant config second, or use from_pretrained")
    location = Location(name_or_folder, **{key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs})
    return load_through(Packer, location, config, filter_fn, **kwargs)


def load_through(
    packer: Any, location: Location, config: ConfigOrRecipe | None, filter_fn: FilterFn | None, /, **kwargs: Any
) -> Any:
    """`load`, with `packer(model, config, filter_fn)` in place of `Packer`."""
    wanted = [] if config is None else [each.weight_format for each in Rules(config).used]
    shard = take_over_sharding(kwargs)
    location.refuse_adapter()
    checkpoint = open_checkpoint(location, kwargs.pop("variant", None))
    trust_remote_code = bool(kwargs.get("trust_remote_code"))
    wants_info, strict = kwargs.pop("output_loading_info", False), not kwargs.pop("ignore_mismatched_sizes", False)
    model_class, kwargs = model_config.build(checkpoint, kwargs)
    location.check_unchanged()  # Every file is open or read by now.

    kept = {stored.format for stored in checkpoint.tensors.values() if stored.format}
    if wanted and not all(any(same_encoding(format, other) for other in wanted) for format in kept):
        specs = listing(sorted(format.spec for format in kept))
        message = f"{location.name} has weights packed as {specs}; they stay so, and only dense ones are quantized"
        warnings.warn(message, stacklevel=2)
    make_packer = None if config is None else lambda model: packer(model, config, filter_fn)
    model, info = _from_pretrained(model_class, checkpoint, make_packer, strict, kwargs)
    model.name_or_path = model.config.name_or_path = location.given_name
    if model.can_generate():
        _finish_generation(model, location, trust_remote_code)
    source.remember(model, checkpoint, trust_remote_code)
    if config is None and not has_packed_weights(model):
        model.hf_quantizer.remove_quantization_config(model)
    shard(model)
    return (model, info) if wants_info else model
