"""The `generate` that `fuse_` gives a model. transformers prepares the call, and then runs the decoding loop here."""

import collections
import functools
import inspect
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from mxquant._pickling import picklable
from mxquant.engine import Unfusable
from mxquant.engine.lookup import PromptLookup
from mxquant.hf.fusing.builder import Loaded, ProgramCache, checked_facts
from mxquant.hf.fusing.choosing import Sequences
from mxquant.hf.fusing.facts import Watch
from mxquant.hf.fusing.forward import check_arguments, check_environment
from mxquant.hf.fusing.methods import Method
from mxquant.hf.fusing.steps import NativeSteps, forward_step, language_model, last_logits

_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]  # between `self` and `**kwargs`
# The arguments and generation settings that the loop does not reproduce, with the value that turns each off.
_UNSUPPORTED = {
    **dict.fromkeys(("custom_generate", "assistant_model", "assistant_early_exit", "dola_layers", "constraints")),
    **dict.fromkeys(("use_mtp", "is_assistant", "synced_gpus", "token_healing", "penalty_alpha"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), False),
    **{"force_words_ids": None, "num_beams": 1, "use_cache": True, "cache_implementation": "dynamic"},
}
# What a draft token adds to the time of a step, with a margin. In a mixture it brings experts of its own, and a
# recurrent model copies its state first.
_DRAFT_COST, _HIGH_DRAFT_COST = 0.4, 0.7
_LONGEST_DRAFT = 31


@picklable
class FusedGenerate(Method):
    name = "generate"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.programs = ProgramCache(language_model, generates=True)
        self.fallbacks: collections.Counter[str] = collections.Counter()

    def has_loop(self) -> bool:
        """Whether the model, as it is now, lets greedy search and sampling run in the decoding loop."""
        try:
            return bool(self.programs.load(self.__wrapped__.__self__))
        except Unfusable:
            return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generate, given = self.__wrapped__, dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        try:
            if len(given) != len(args) + len(kwargs) or generate.__func__ is not GenerationMixin.generate:
                raise Unfusable("the model has a generate of its own, or the arguments do not fit it")
            _prepare_arguments(generate.__self__, given)
            check_environment()
            loaded = self.programs.load(generate.__self__)
        except Unfusable as reason:
            self.fallbacks[str(reason)] += 1
        else:
            # transformers gives the streamer the prompt, but does not pass it on to a custom loop.
            loop = functools.partial(_decode, self, loaded, Watch(loaded.facts), given.get("streamer"))
            return generate(given.pop("inputs", None), **given | {"custom_generate": loop})
        return generate(*args, **kwargs)


def _prepare_arguments(model: Any, given: dict[str, Any]) -> None:
    """Refuse what the loop cannot do. Stop strings become a criterion, since a custom loop gets no tokenizer."""

    def setting(name: str) -> Any:
        values = (getattr(config, name, None) for config in (given.get("generation_config"), model.generation_config))
        return given[name] if name in given else next((value for value in values if value is not None), None)

    for name, off in _UNSUPPORTED.items():
        if (value := setting(name)) is not None and value != off:
            raise Unfusable(f"{name} is {value if isinstance(value, int | str) else 'set'}")
    check_arguments(model.config, {}, set())
    if (strings := setting("stop_strings")) is not None:
        if given.get("tokenizer") is None:
            raise Unfusable("stop_strings are set without a tokenizer")
        criteria = list(given.get("stopping_criteria") or ())
        if StopStringCriteria not in map(type, criteria):
            criteria.insert(0, StopStringCriteria(given["tokenizer"], strings))
        given.update(stop_strings=None, stopping_criteria=StoppingCriteriaList(criteria))


def _decode(
    method: FusedGenerate,
    loaded: Loaded,
    watch: Watch,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Greedy search or sampling. The prompt goes through the model's `forward`, which knows about images and such."""
    users_cache = getattr(model_kwargs["cache"], "_is_user_defined", False)
    text = Sequences(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    outer = checked_facts.set(loaded.facts if not text.runs_user_code or watch.sees_no_change() else None)
    try:
        outputs = model._prefill(input_ids, generation_config, model_kwargs)
    finally:
        checked_facts.reset(outer)
    model_kwargs["cache"] = outputs.cache
    text.extend(last_logits(outputs))
    del outputs
    longest_draft = min(generation_config.prompt_lookup_num_tokens or 0, _LONGEST_DRAFT) if len(input_ids) == 1 else 0
    try:
        while not text.done:
            if text.runs_user_code and not watch.sees_no_change():
                watch = Watch((loaded := method.programs.load(model)).facts)
            steps = NativeSteps(loaded, model, model_kwargs, text.columns, longest_draft)
            cost = _HIGH_DRAFT_COST if loaded.interface.has_experts or loaded.interface.states else _DRAFT_COST
            lookup = PromptLookup(text.ids()[0].tolist(), cost) if longest_draft else None
            is_stuck = _decode_natively(text, steps, watch, lookup, longest_draft, users_cache)
            steps.commit()
            if is_stuck:
                text.extend(forward_step(model, text.ids(), model_kwargs, len(text.columns)))
    except Unfusable as reason:
        method.fallbacks[str(reason)] += 1
    while not text.done:
        text.extend(forward_step(model, text.ids(), model_kwargs, len(text.columns)))
    return text.finish(model_kwargs["cache"])


def _decode_natively(
    text: Sequences,
    steps: NativeSteps,
    watch: Watch,
    lookup: PromptLookup | None,
    longest_draft: int,
    users_cache: bool,
) -> bool:
    """Extend the text until it ends or user code changes the model or the cache. True means that a step was refused.

    Each token is chosen from the model's logits as it would be without a draft. The draft only supplies the logits for
    the following token early, which are used if it guessed this one. So it changes no token and no probability.
    """
    is_current = True
    while is_current and not text.done:
        draft = lookup.draft(int(min(longest_draft, text.remaining - 1))) if lookup else []
        if not (results := steps.run(draft)):
            return True
        if users_cache and text.runs_user_code and not lookup:  # That code may look into the cache.
            steps.commit()
        for logits, guess in zip(results, [*draft, None], strict=False):
            token = text.extend(logits)[0]
            if lookup:
                lookup.append(token)
            is_current = not text.runs_user_code or (watch.sees_no_change() and not steps.cache_was_edited())
            if text.done or not is_current or token != guess:
                break
        if draft:
            steps.reject()
    return False
