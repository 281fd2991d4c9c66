"""The decoding loop of a fused model against transformers' own, and what a fused model must survive."""

import _thread
import contextlib
import copy
import functools
import signal
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from family_models import FAMILIES
from fused_models import build, logits
from gguf_models import byte_level
from helpers import relative_error
from torch.profiler import ProfilerActivity, profile

PADDED = torch.tensor([[0, 0, 5, 9, 11], [3, 1, 4, 1, 5]])
REPEATS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6] * 4])
FULL = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def generate(model, ids=PADDED, **options):
    torch.manual_seed(0)
    return model.generate(ids, **{"attention_mask": (ids != 0).long(), "max_new_tokens": 12, **options})


def assert_same(models, *args, **options):
    model, summary, twin = models
    got, wanted = (generate(each, *args, **options) for each in (model, twin))
    assert torch.equal(got, wanted) and not summary.unfused_calls
    return got


@pytest.fixture
def steps(hf, monkeypatch):
    """The tokens in each run of a program."""
    counts, append = [], hf.fusing.state.State.append
    monkeypatch.setattr(hf.fusing.state.State, "append", lambda *args: counts.append(args[2]) or append(*args))
    return counts


class Recorder:
    """A streamer, a logits processor and a stopping criterion that keep what they get."""

    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")

    def process(self, ids, scores):
        self.events.append(("process", ids.tolist(), scores.dtype))
        return scores.roll(ids.shape[1] % 2, 1)

    def stop(self, ids, scores):
        self.events.append(("stop", ids.tolist(), scores))
        return ids.shape[1] >= torch.tensor([40, 9])[: len(ids)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_outputs(pair, family):
    model, summary, twin = pair(family)
    got, wanted = (generate(each, **FULL, repetition_penalty=1.3) for each in (model, twin))
    assert type(got) is type(wanted) and torch.equal(got.sequences, wanted.sequences)
    for name in "scores", "logits":
        assert relative_error(torch.stack(got[name]), torch.stack(wanted[name])) < 1e-3
    assert all(len(set(row[5:].tolist())) > 3 for row in wanted.sequences)  # A repeated token would hide mistakes.
    assert got.cache.get_seq_length() == wanted.cache.get_seq_length()
    assert relative_error(got.cache.layers[1].keys[1], wanted.cache.layers[1].keys[1]) < 1e-3
    assert not summary.unfused_calls and not summary.fallbacks


def test_settings_that_end_or_extend_the_text(pair):
    models = pair("Qwen3", vocab_size=96)  # Each of these tokens is a printable character, for the stop string.
    free = assert_same(models, max_new_tokens=140)
    ends = {"eos_token_id": [free[0, 7].item(), free[1, 9].item()]}
    assert assert_same(models, **ends).shape[1] <= 10
    for options in (
        {"min_new_tokens": 8},
        {"min_length": 9, "no_repeat_ngram_size": 2},
        {"min_new_tokens": 4, "suppress_tokens": [free[0, 5].item()], "forced_eos_token_id": 7},
        {"max_new_tokens": 1},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"position_ids": 2 * torch.arange(5).expand(2, 5)},
    ):
        assert_same(models, **ends | options)
    tokenizer = byte_level()
    stop = {"stop_strings": tokenizer.decode(free[1, 8:10]), "tokenizer": tokenizer}
    assert assert_same(models, PADDED[1:], **stop).shape[1] <= 10
    embeddings = models[2].model.embed_tokens(PADDED).detach()
    assert torch.equal(*(each.generate(inputs_embeds=embeddings, max_new_tokens=5) for each in models[::2]))
    assert not models[1].fallbacks


@pytest.mark.parametrize(
    ("ids", "options"), [(PADDED, {"eos_token_id": 95}), (REPEATS, {"prompt_lookup_num_tokens": 5})]
)
def test_user_code_sees_what_transformers_shows_it(pair, ids, options):
    model, summary, twin = pair()
    recorders = Recorder(), Recorder()
    for each, recorder, settings in zip((model, twin), recorders, (options, {"eos_token_id": 95}), strict=True):
        generate(
            each,
            ids,
            streamer=recorder,
            logits_processor=[recorder.process],
            stopping_criteria=[recorder.stop],
            **settings,
        )
    assert recorders[0].events == recorders[1].events and not summary.fallbacks


def test_a_users_cache_is_current_for_processors_and_can_be_continued(pair, oracle):
    results = []
    for model in pair("Mistral", sliding_window=7)[::2]:
        cache, lengths = oracle("transformers").DynamicCache(config=model.config), []
        note = [lambda _, scores, cache=cache, lengths=lengths: lengths.append(cache.get_seq_length()) or scores]
        first = generate(model, PADDED[1:], cache=cache, logits_processor=note)
        results.append((lengths, generate(model, torch.cat([first, PADDED[1:]], 1), cache=cache).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 4}])
def test_processors_may_read_the_cache_and_without_drafts_edit_it(pair, oracle, options):
    results = []
    for model, settings in zip(pair()[::2], (options, {}), strict=True):
        cache = oracle("transformers").DynamicCache()

        def edit(ids, scores, cache=cache):
            if ids.shape[1] == 35:
                cache.layers[0].values = cache.layers[0].values * (1 if options else -2)
            return scores

        output = generate(model, REPEATS, cache=cache, logits_processor=[edit], **FULL, **settings)
        results.append((torch.stack(output.logits), cache.layers[0].values))
    assert max(map(relative_error, *results)) < 1e-3


def test_changes_between_calls_of_generate_and_in_a_streamer(pair):
    model, summary, twin = models = pair()

    def replace_norms(model, tokens=None):
        model.model.norm.weight.data = model.model.norm.weight.data.roll(1)
        model.model.layers[0].input_layernorm.weight.data = model.model.norm.weight.data / 2

    for change in id, id, lambda m: setattr(m.model.layers[0].self_attn, "scaling", -1.0), id, replace_norms:
        change(model), change(twin)
        assert_same(models)
    streamers = (types.SimpleNamespace(put=functools.partial(replace_norms, each), end=tuple) for each in (model, twin))
    assert torch.equal(generate(model, streamer=next(streamers)), generate(twin, streamer=next(streamers)))
    assert not summary.fallbacks


def test_a_static_cache_and_guidance(pair, oracle):
    model, summary, twin = models = pair()
    assert_same(models, PADDED[1:], guidance_scale=2.0)
    caches = [oracle("transformers").StaticCache(model.config, 20) for _ in range(2)]
    assert torch.equal(generate(model, cache=caches[0]), generate(twin, cache=caches[1]))
    assert list(summary.fallbacks) == list(summary.unfused_calls) and "StaticCache" in repr(summary)


def test_sampling_follows_the_seed_and_the_models_distribution(pair):
    model, summary, twin = pair()
    ids, options = PADDED[1:, :2], {"do_sample": True, "top_p": 0.6, "top_k": 8, "temperature": 0.7}
    tokens = generate(model, ids, max_new_tokens=1, num_return_sequences=2000, **options)[:, -1]
    wanted = generate(twin, ids, max_new_tokens=1, **options, **FULL).scores[0][0].softmax(0)
    assert (tokens.bincount(minlength=len(wanted)) / 2000 - wanted).abs().max() < 0.04 and wanted[tokens].min() > 0
    first = generate(model, **options)
    assert torch.equal(first, generate(model, **options, **FULL).sequences)
    assert not torch.equal(first, model.generate(PADDED, max_new_tokens=12, **options)) and not summary.fallbacks


@pytest.mark.parametrize(("family", "window"), [("Llama", None), ("Mistral", 7), ("GptOss", 7)])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.1}])
def test_prompt_lookup_changes_no_token(pair, steps, family, window, options):
    model, summary, _ = pair(family, tie_word_embeddings=True, sliding_window=window)
    options = options | {"max_new_tokens": 150, "return_dict_in_generate": True}
    # This makes the text repeat itself, with a change now and then.
    options["logits_processor"] = [
        lambda ids, scores: scores.index_add(1, ids[:, -8], torch.tensor([[9.0 * (ids.shape[1] % 37 > 0)]]))
    ]
    wanted = generate(model, REPEATS, **options)
    steps.clear()
    got = generate(model, REPEATS, prompt_lookup_num_tokens=6, **options)
    assert torch.equal(got.sequences, wanted.sequences) and not summary.fallbacks
    assert len(steps) < 100 and sum(steps[1:]) > 149 and max(steps[1:]) == 7
    assert relative_error(got.cache.layers[0].keys, wanted.cache.layers[0].keys) < 1e-3


def test_rope_that_changes_with_the_length(pair):
    models = pair(rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=1e4), max_position_embeddings=10)
    got, wanted = (torch.stack(generate(each, **FULL).logits) for each in models[::2])
    assert relative_error(got, wanted) < 1e-3 and "rotary embedding changes" in repr(models[1])


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (id, {"num_beams": 2}, "num_beams is 2"),
        (id, {"use_cache": False}, "use_cache is False"),
        (lambda m: m.lm_head.register_forward_hook(lambda *args: -args[2]), {}, "lm_head has a hook"),
        (lambda m: m.model.embed_tokens.register_forward_hook(lambda *args: -args[2]), {}, "embed_tokens has a hook"),
        (lambda m: m.model.register_forward_pre_hook(lambda *args: None), {}, "model has a hook"),
        (lambda m: m.model.rotary_emb.register_forward_hook(lambda *args: args[2][::-1]), {}, "rotary_emb has a hook"),
    ],
)
def test_other_calls_take_transformers_loop_with_fused_layers(pair, change, options, reason):
    model, summary, twin = models = pair()
    change(model), change(twin)
    assert_same(models, **options)
    assert summary.fallbacks.total() == 1 and reason in repr(summary)


def beyond_32_tokens(original):
    @functools.wraps(original)
    def replacement(*args, **kwargs):
        result = original(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        first *= 2 if 40 in first.shape else 1
        return result

    return replacement


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "LlamaAttention.forward",
        "LlamaRMSNorm.forward",
        "apply_rotary_pos_emb",
        "rotate_half",
        "nn.Linear.forward",
        "nn.functional.scaled_dot_product_attention",
    ],
)
@torch.no_grad()
def test_replaced_code_runs_unfused(hf, pair, monkeypatch, name, early):
    model, summary, twin = pair()
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, sys.modules[type(model).__module__])
    ids = torch.arange(40).unsqueeze(0)
    before = model(ids).logits
    monkeypatch.setattr(owner, last, beyond_32_tokens(getattr(owner, last)))
    summary = hf.fuse_(model := copy.deepcopy(twin)) if early else summary
    assert torch.equal(model(ids).logits, twin(ids).logits) and relative_error(twin(ids).logits, before) > 0.01
    assert f"{last} has been replaced" in repr(summary)


@pytest.mark.parametrize("run", [logits, lambda model: torch.stack(generate(model, **FULL).logits)])
def test_weights_stay_alive_while_another_thread_replaces_them(hf, pair, monkeypatch, run):
    model, append = pair()[0], hf.fusing.state.State.append
    wanted, litter = run(model), []

    def replace_first(*args):
        model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()}, assign=True)
        litter.extend(torch.full([size], 255, dtype=torch.uint8) for size in [128, 256, 1024, 2048, 2560] * 8)
        append(*args)

    monkeypatch.setattr(hf.fusing.state.State, "append", replace_first)
    assert torch.equal(run(model), wanted)


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_many_short_sequences_take_about_the_unfused_memory(hf, use_cache):
    model, ids = build(num_hidden_layers=12), torch.ones(512, 4, dtype=torch.long)

    def peak():
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            model(ids, use_cache=use_cache)
        events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    unfused, summary = peak(), hf.fuse_(model)
    assert peak() < 1.5 * unfused and not summary.unfused_calls


@torch.no_grad()
def test_ctrl_c_stops_a_long_prompt_between_two_ops_and_leaves_the_cache(hf, pair, monkeypatch, steps, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model, summary, twin = pair()
    ids = torch.arange(1300).unsqueeze(0) % 640
    cache = model(ids[:, :5]).cache
    library, counts = hf.fusing.forward.cpu_kernels().library, []
    run_ops = library.mxq_run_ops

    def interrupted(context, ops, count, step):
        counts.append(count)
        if len(counts) == 3:
            _thread.interrupt_main()
        return run_ops(context, ops, count, step)

    monkeypatch.setattr("mxquant.engine.program._WORK_PER_CALL", 10**6)
    monkeypatch.setattr(library, "mxq_run_ops", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(ids[:, 5:], cache=cache)
    assert counts == [1, 1, 1] and cache.get_seq_length() == 5
    steps.clear()
    assert relative_error(model(ids[:, 5:], cache=cache).logits, twin(ids).logits[:, 5:]) < 2e-4
    assert steps == [512, 512, 271] and not summary.unfused_calls


def test_a_negative_end_token_rules_out_no_token(pair):
    assert assert_same(pair(), eos_token_id=-1, min_new_tokens=5, sequence_bias=[[[639], 50.0]])[:, 5:].eq(639).all()


@pytest.mark.parametrize("penalty", [0.8, 1.1, 3.0])
def test_repetition_penalty_with_padding_lookup_and_sampling(pair, oracle, penalty):
    model, summary, twin = models = pair("Qwen3")
    options = {"repetition_penalty": penalty, "max_new_tokens": 30}
    ids = assert_same(models, **options)
    assert not torch.equal(ids, generate(twin, max_new_tokens=30))
    # The padding is the token that the model would write next, and must not be penalized.
    padded = PADDED.where(PADDED != 0, ids[0, 5])
    assert torch.equal(assert_same(models, padded, attention_mask=PADDED != 0, **options)[:, 5:], ids[:, 5:])
    assert_same(models, eos_token_id=ids[0, 8].item(), do_sample=True, top_k=1, **options)
    assert torch.equal(
        generate(model, REPEATS, prompt_lookup_num_tokens=4, **options), generate(twin, REPEATS, **options)
    )
    for ignored in 3, 12:
        processor = oracle("transformers").RepetitionPenaltyLogitsProcessor(penalty, prompt_ignore_length=ignored)
        assert_same(models, logits_processor=[processor], max_new_tokens=30)
    assert not summary.fallbacks


def test_a_wrapper_around_the_fused_forward_runs_for_every_token(pair):
    model, summary, twin = models = pair("Qwen3")
    before, fused = assert_same(models), model.model.forward

    def negated(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        output.last_hidden_state = -output.last_hidden_state
        return output

    for each in model, twin:
        each.model.forward = functools.partial(negated, each.model.forward)
    assert not torch.equal(assert_same(models), before) and "model has a forward of its own" in repr(summary)
    model.model.forward = fused
    assert torch.equal(generate(model), before) and summary.fallbacks.total() == 1


def test_a_nested_criterion_may_register_a_global_hook(pair, oracle):
    results = []
    for model in pair()[::2]:
        with contextlib.ExitStack() as hooks:

            def register(ids, scores, hooks=hooks, head=model.lm_head):
                if ids.shape[1] == 7:
                    add_hook = torch.nn.modules.module.register_module_forward_hook
                    hooks.enter_context(add_hook(lambda module, _, output: -output if module is head else None))
                return False

            results.append(generate(model, stopping_criteria=[oracle("transformers").StoppingCriteriaList([register])]))
    assert torch.equal(*results) and not torch.equal(results[1], generate(model))


def test_transformers_own_loop_samples_the_unfused_tokens(pair):
    model, summary, twin = pair()
    streamers = Recorder(), Recorder()
    for each, streamer in zip((model, twin), streamers, strict=True):
        torch.manual_seed(0)
        type(each).generate(each, REPEATS, do_sample=True, max_new_tokens=8, streamer=streamer)
    assert streamers[0].events == streamers[1].events and len(streamers[0].events) == 10 and not summary.unfused_calls


def test_threads_generate_at_once(pair):
    model, summary, twin = pair("Mistral", sliding_window=7)
    prompts = [REPEATS[:, start:] for start in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(functools.partial(generate, model), prompts))
    assert all(map(torch.equal, results, (generate(twin, ids) for ids in prompts))) and not summary.fallbacks


def test_a_bug_in_a_program_is_not_taken_for_an_unfusable_model(hf, monkeypatch):
    model = build()
    del model.model.layers[0].mlp.act_fn
    assert hf.fuse_(model).reason == "layers.0.mlp.act_fn is missing"
    model.model.layers[0].mlp.act_fn = torch.tanh
    assert hf.fuse_(model).reason == "layers.0.mlp.act_fn is a function, not a module"
    monkeypatch.delattr("mxquant.engine.Builder.rope")
    with pytest.raises(AttributeError, match="rope"):
        hf.fuse_(build())
