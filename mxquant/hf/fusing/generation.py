"""The `generate` that `fuse_` gives a model. transformers prepares the call, and then runs the decoding loop here."""

import collections
import inspect
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from mxquant._pickling import picklable
from mxquant.engine import Unfusable
from mxquant.engine.lookup import PromptLookup
from mxquant.hf.fusing.builder import ProgramCache
from mxquant.hf.fusing.forward import check_arguments, check_environment
from mxquant.hf.fusing.guards import ChangeDetector, checked_guards
from mxquant.hf.fusing.methods import Method
from mxquant.hf.fusing.processors import GeneratedText
from mxquant.hf.fusing.steps import NativeSteps, forward_step, language_model, last_logits

_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]  # between `self` and `**kwargs`
# The arguments and generation settings that the loop does not reproduce, with the value that turns each off.
_UNSUPPORTED = {
    **dict.fromkeys(("custom_generate", "assistant_model", "assistant_early_exit", "dola_layers", "constraints")),
    **dict.fromkeys(("use_mtp", "is_assistant", "synced_gpus", "token_healing", "penalty_alpha"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), False),
    **{"force_words_ids": None, "num_beams": 1, "use_cache": True, "cache_implementation": "dynamic"},
}
# The share of a step's time that one draft token adds, with a margin. It is higher in a mixture of experts, where the
# token selects other experts, and in a recurrent model, which has to copy its state first.
_DRAFT_COST, _HIGH_DRAFT_COST = 0.4, 0.7
_MAX_DRAFT = 31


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
            return bool(self.programs.load(self.model))
        except Unfusable:
            return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generate, given = self.__wrapped__, dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        try:
            if len(given) != len(args) + len(kwargs) or generate.__func__ is not GenerationMixin.generate:
                raise Unfusable("the model has a generate of its own, or the arguments do not fit it")
            _prepare_arguments(self.model, given)
            loop = _DecodingLoop(self, self.model, given.get("streamer"))
        except Unfusable as reason:
            self.fallbacks[str(reason)] += 1
        else:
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


class _DecodingLoop:
    """Greedy search or sampling, for one call of `generate`."""

    def __init__(self, method: FusedGenerate, model: Any, streamer: Any) -> None:
        self._method = method
        self._streamer = streamer  # transformers gives it the prompt, but does not pass it on to a custom loop.
        self._load(model)

    def _load(self, model: Any) -> None:
        check_environment()
        self._loaded = self._method.programs.load(model)
        self._detector = ChangeDetector(self._loaded.guards)

    def _model_changed(self, text: GeneratedText) -> bool:
        return text.runs_user_code and self._detector.has_changed()

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """The prompt goes through the model's `forward`, which also handles images."""
        is_users_cache = getattr(model_kwargs["cache"], "_is_user_defined", False)
        text = GeneratedText(input_ids, logits_processor, stopping_criteria, generation_config, self._streamer)
        previous = checked_guards.set(None if self._model_changed(text) else self._loaded.guards)
        try:
            outputs = model._prefill(input_ids, generation_config, model_kwargs)
        finally:
            checked_guards.reset(previous)
        model_kwargs["cache"] = outputs.cache
        text.extend(last_logits(outputs))
        del outputs
        max_draft = min(generation_config.prompt_lookup_num_tokens or 0, _MAX_DRAFT) if len(input_ids) == 1 else 0
        try:
            while not text.done:
                if self._model_changed(text):
                    self._load(model)
                steps = NativeSteps(self._loaded, model, model_kwargs, text.generated, max_draft)
                needs_forward = self._run_steps(text, steps, max_draft, is_users_cache)
                steps.commit()
                if needs_forward:
                    text.extend(forward_step(model, text.ids(), model_kwargs, len(text.generated)))
        except Unfusable as reason:
            self._method.fallbacks[str(reason)] += 1
        while not text.done:
            text.extend(forward_step(model, text.ids(), model_kwargs, len(text.generated)))
        return text.finish(model_kwargs["cache"])

    def _run_steps(self, text: GeneratedText, steps: NativeSteps, max_draft: int, is_users_cache: bool) -> bool:
        """Extend the text until it ends, or user code changes the model or the cache, or a token needs `forward_step`.

        Returns True in the last case. Each token is chosen from the same logits as without a draft. A draft only
        supplies the next logits early, which are used if it guessed this token. So it changes no token or probability.
        """
        interface = self._loaded.interface
        cost = _HIGH_DRAFT_COST if interface.has_experts or interface.states else _DRAFT_COST
        lookup = PromptLookup(text.ids()[0].tolist(), cost) if max_draft else None
        changed = False
        while not (changed or text.done):
            draft = lookup.draft(int(min(max_draft, text.remaining - 1))) if lookup else []
            if not (results := steps.run(draft)):
                return True
            if is_users_cache and text.runs_user_code and not lookup:  # That code may look into the cache.
                steps.commit()
            for logits, guess in zip(results, [*draft, None], strict=False):
                token = text.extend(logits)[0]
                if lookup:
                    lookup.append(token)
                changed = self._model_changed(text) or steps.cache_was_edited()
                if text.done or changed or token != guess:
                    break
            if draft:
                steps.reject()
        return False
