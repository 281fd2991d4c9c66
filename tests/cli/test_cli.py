import io
import itertools
import re
import shutil
import sys

import pytest
import torch

from mxquant import MXConfig, backends, cli, quantize_, reference

WORDS = ["<unk>", "<s>", "</s>", "user", *(f"w{i}" for i in range(28))]


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    """A small random language model with a tokenizer, whose context holds 24 tokens."""
    transformers, tokenizers, path = oracle("transformers"), oracle("tokenizers"), tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ {'user': 'user', 'system': '<s>'}.get(m.role, '') }} {{ m.content }} "
        "{{ 'w0' if m.role == 'user' }} {% endfor %}"
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=24,
        initializer_range=0.5,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@pytest.fixture
def mxquant(capsys):
    def run(*argv):
        capsys.readouterr()
        return (cli.main([str(arg) for arg in argv]), *capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("options", "config", "prompt", "bits"),
    [
        ([], MXConfig(elem_dtype="int8", scale_rounding="search"), [3, 5, 6, 4], "8.25"),
        (
            ["--raw", "--elem-dtype", "fp6_e2m3", "--hadamard"],
            MXConfig(elem_dtype="fp6_e2m3", hadamard=True),
            [5, 6],
            "6.25",
        ),
        (["--raw", "--nvfp4"], MXConfig(round_scales_to_power_of_2=False), [5, 6], "4.51"),
    ],
)
def test_generate(mxquant, folder, oracle, options, config, prompt, bits):
    model = oracle("transformers").AutoModelForCausalLM.from_pretrained(folder)
    quantize_(model, config)
    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :]
    status, out, err = mxquant("generate", folder, "w1 w2", "--max-new-tokens", 8, "--head", "dense", *options)
    assert (status, out.split()) == (0, [WORDS[token] for token in wanted])
    assert f"(float32: 156.4 kB), with 7 weights at {bits} bits a value" in err
    assert re.search(r"8 tokens: the first after [\d.]+ s, then [\d.]+ tokens/s\n$", err)


@pytest.mark.parametrize(
    ("capability", "options", "dtype"),
    [
        (None, [], torch.float32),
        (None, ["--dtype", "bfloat16"], torch.bfloat16),
        ((9, 0), [], torch.bfloat16),
        ((7, 5), [], torch.float16),
        ((9, 0), ["--dtype", "float32"], torch.float32),
    ],
)
def test_the_dtype_suits_the_device(mxquant, folder, oracle, monkeypatch, capability, options, dtype):
    """The model is loaded as for a GPU, and then stays on the CPU."""
    generator, used = oracle("mxquant.cli.generator"), []
    if capability:
        fastest = generator._fastest_dtype
        monkeypatch.setattr(generator, "_fastest_dtype", lambda _: fastest(torch.device("cuda")))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(generator.TextGenerator, "introduce", lambda self: used.append(self.model.dtype))
    assert mxquant("generate", folder, "w1", "--max-new-tokens", 1, *options)[0] == 0 and used == [dtype]


def expected(oracle, folder, ids, count):
    """What the unfused model, with an int8 head, writes after `ids`."""
    model = oracle("transformers").AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    quantize_(model, MXConfig(elem_dtype="int8", scale_rounding="search"))
    quantize_(model, MXConfig(elem_dtype="int8"), lambda _, fqn: fqn.endswith(("lm_head", "embed_tokens")))
    return model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def test_generate_fuses_packs_the_head_and_takes_a_system_prompt_and_stdin(mxquant, folder, oracle, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffw1 w2\n"))
    status, out, err = mxquant("generate", folder, "-", "--system", "w7", "--max-new-tokens", 6)
    assert (status, out.split()) == (0, [WORDS[token] for token in expected(oracle, folder, [1, 11, 3, 5, 6, 4], 6)])
    assert "with 9 weights at 8.25 bits a value\nFused 1 decoder layer\n" in err


def test_sizes_are_compared_with_the_checkpoints_dtype(mxquant, folder, oracle, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    oracle("transformers").AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").save_pretrained(tmp_path)
    assert "(bfloat16: 78.2 kB)" in mxquant("generate", tmp_path, "w1", "--max-new-tokens", 1)[2]


def test_chat_keeps_its_cache(hf, mxquant, folder, oracle, monkeypatch):
    first = expected(oracle, folder, [3, 5, 4], 4)
    second = expected(oracle, folder, [3, 5, 4, *first, 3, 6, 7, 4], 4)
    read, append = [], hf.fusing.state.State.append
    monkeypatch.setattr(hf.fusing.state.State, "append", lambda *args: read.append(args[2]) or append(*args))
    monkeypatch.setattr(sys, "stdin", io.StringIO("w1\n\nw2 w3\n" + "w1 " * 24))
    status, out, err = mxquant("chat", folder, "--max-new-tokens", 4)
    assert [line.split() for line in out.splitlines()] == [[WORDS[i] for i in turn] for turn in (first, second)]
    assert read[-8:] == [3, 1, 1, 1, 5, 1, 1, 1]
    assert status == 1 and "the message has 26 tokens, and the model's context holds 24" in err


@pytest.mark.slow
def test_chat_forgets_its_oldest_turns_when_the_context_is_full(mxquant, folder, oracle, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w1\nw2 w3\nw4 w5\n"))
    status, out, err = mxquant("chat", folder, "--system", "w7", "--max-new-tokens", 4)
    _, second, third = ([WORDS.index(word) for word in line.split()] for line in out.splitlines())
    assert third == expected(oracle, folder, [1, 11, 3, 6, 7, 4, *second, 3, 8, 9, 4], 4)
    assert status == 0 and err.count("The context of 24 tokens is full, so the oldest turn is forgotten.") == 1


@pytest.mark.slow
def test_chat_at_a_terminal_outlives_ctrl_c_and_a_bad_message(mxquant, folder, oracle, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def put(self, ids):
        if next(calls) == 7:  # the second token of the second answer
            raise KeyboardInterrupt
        own(self, ids)

    calls, own = itertools.count(), oracle("transformers").TextStreamer.put
    monkeypatch.setattr(oracle("transformers").TextStreamer, "put", put)
    monkeypatch.setattr(sys, "stdin", Terminal("w1\nw9 w9\n" + "w1 " * 24 + "\nw2 w3\n"))
    status, out, err = mxquant("chat", folder, "--max-new-tokens", 4)
    second = expected(oracle, folder, [3, 5, 4, *expected(oracle, folder, [3, 5, 4], 4), 3, 6, 7, 4], 4)
    assert status == 0 and out.split()[-5:-1] == [WORDS[token] for token in second]
    assert "interrupted; this turn is forgotten" in err and "holds 24; this turn is forgotten" in err


@pytest.mark.slow
def test_chat_with_a_checkpoint_that_names_its_cache(mxquant, folder, oracle, monkeypatch, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    oracle("transformers").GenerationConfig(cache_implementation="static").save_pretrained(tmp_path)
    answers = []
    for model in folder, tmp_path:
        monkeypatch.setattr(sys, "stdin", io.StringIO("w1\nw2 w3\n"))
        answers.append(mxquant("chat", model, "--max-new-tokens", 4)[:2])
    assert answers[0] == answers[1]


def test_generate_stops_at_the_end_of_the_context(mxquant, folder):
    status, out, err = mxquant("generate", folder, "w1 " * 23, "--raw")
    assert (status, len(out.split())) == (0, 1)
    assert "1 token after" in err


def test_sampling_follows_the_seed(mxquant, folder):
    first, again, other = (mxquant("generate", folder, "w1", "--temperature", 5, "--seed", n)[1] for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["caf\udce9"], "the prompt is not valid"),
        (["w1 " * 30], "the prompt has 32 tokens, and the model's context holds 24"),
        (["w1", "--raw", "--system", "w2"], "--system needs a chat template, which --raw turns off"),
        (["w1", "--temperature", "-1"], "--temperature must be"),
        (["w1", "--device", "cuda:99"], "--device cuda:99 cannot be used"),
        (["w1", "--nvfp4", "--scale-rounding", "even"], "applies to power-of-two scales only"),
    ],
)
def test_errors_take_one_line(mxquant, folder, arguments, message):
    status, out, err = mxquant("generate", folder, *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("mxquant: error: ") and message in err


def test_a_folder_without_a_model(mxquant, tmp_path, monkeypatch, oracle):
    oracle("transformers")
    status, _, err = mxquant("generate", tmp_path, "w1")
    assert (status, err.count("\n")) == (1, 1)
    assert str(tmp_path) in err
    monkeypatch.setenv("MXQUANT_TRACEBACK", "1")
    with pytest.raises((OSError, ValueError)):
        mxquant("generate", tmp_path, "w1")


def test_a_missing_extra_is_named(mxquant, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for module in "mxquant.cli.commands.generate", "mxquant.cli.generator":  # as in a new process
        monkeypatch.delitem(sys.modules, module, raising=False)
    status, _, err = mxquant("generate", tmp_path, "w1")
    assert (status, err) == (
        1,
        "mxquant: error: this command needs transformers; install mxquant with its `hf` extra\n",
    )


@pytest.mark.parametrize("command", ["generate", "chat", "quantize", "eval", "doctor"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: mxquant {command}")


def test_doctor(mxquant):
    status, out, _ = mxquant("doctor")
    assert (status, out.splitlines()[-1]) == (0, "All is well.")
    assert f"CPU backend {backends.default_cpu_backend().name} (in use): known answers are right" in out
    assert f"torch {torch.__version__}" in out


def test_doctor_says_what_is_wrong(mxquant, monkeypatch):
    class Broken(backends.Reference):
        @staticmethod
        def dequantize(packed, out):
            reference.dequantize(packed, out)
            out.neg_()

    monkeypatch.setattr(backends, "cpu_backends", lambda: ({"reference": Broken()}, "invalid ELF header"))
    monkeypatch.setenv("MXQUANT_BACKEND", "avx9")
    status, out, _ = mxquant("doctor")
    assert status == 1
    assert "Problem: invalid ELF header. Install a wheel" in out
    assert "Problem: MXQUANT_BACKEND='avx9' is not supported" in out
    assert "Problem: CPU backend reference: dequantize gave [-0.5," in out
