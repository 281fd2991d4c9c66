"""Small random transformers models, and what the checkpoint tests compare them by."""

import json

import torch

from mxquant import MXTensor

_DECODER = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    max_position_embeddings=64,
    initializer_range=0.1,
)
_ENCODER = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", dict(_DECODER, tie_word_embeddings=True)),
    "mixtral": ("MixtralForCausalLM", dict(_DECODER, num_hidden_layers=1, num_local_experts=12, num_experts_per_tok=2)),
    "gpt_oss": (
        "GptOssForCausalLM",
        dict(
            _DECODER,
            intermediate_size=96,
            num_local_experts=4,
            num_experts_per_tok=2,
            sliding_window=8,
            rope_parameters={"rope_type": "default", "rope_theta": 1e4},
        ),
    ),
    "granitemoe": (
        "GraniteMoeForCausalLM",
        dict(_DECODER, num_local_experts=3, num_experts_per_tok=2, tie_word_embeddings=True),
    ),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        dict(
            _DECODER, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=64
        ),
    ),
    "t5": (
        "T5ForConditionalGeneration",
        dict(vocab_size=96, d_model=64, d_ff=128, d_kv=32, num_heads=2, num_layers=1, decoder_start_token_id=0),
    ),
    "gpt2": ("GPT2LMHeadModel", dict(vocab_size=96, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)),
    "falcon": ("FalconForCausalLM", dict(vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)),
    "vit": ("ViTForImageClassification", dict(_ENCODER, image_size=16, patch_size=8, num_labels=8)),
    "bert": ("BertModel", dict(_ENCODER, vocab_size=96, max_position_embeddings=64)),
    "bert-classifier": ("BertForSequenceClassification", dict(_ENCODER, vocab_size=96, max_position_embeddings=64)),
    "resnet": ("ResNetForImageClassification", dict(embedding_size=32, hidden_sizes=[128], depths=[1])),
    "wav2vec2": (
        "Wav2Vec2ForSequenceClassification",
        dict(_ENCODER, conv_dim=[32, 32], conv_stride=[5, 4], conv_kernel=[10, 4], num_conv_pos_embeddings=8),
    ),
}
IDS = torch.arange(3, 27).view(2, 12)


def tiny(kind="llama", dtype=torch.bfloat16, **changes):
    import transformers

    name, settings = _ARCHITECTURES[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class._from_config(model_class.config_class(**{**settings, **changes}), dtype=dtype).eval()


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(example(model), **decoder).logits


def example(model):
    if model.main_input_name == "pixel_values":
        return torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16).to(model.dtype)
    return IDS


def packed(model):
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, MXTensor)}


def snapshot(model):
    """Everything about a model's tensors that a checkpoint must keep, in a form that `==` compares."""

    def raw(tensor):
        return tensor.dtype, tensor.shape, tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()

    def describe(tensor):
        if not isinstance(tensor, MXTensor):
            return raw(tensor) if isinstance(tensor, torch.Tensor) else tensor
        parts = [raw(part) for part in tensor.packed[:3] if part is not None]
        return tensor.format, tensor.axis, tensor.activations, tensor.dtype, tensor.shape, parts

    return {name: describe(tensor) for name, tensor in model.state_dict().items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edit_json(file, change):
    record = json.loads(file.read_text())
    change(record)
    file.write_text(json.dumps(record))


def word_tokenizer(**options):
    """A tokenizer for the words w0 to w95."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def encoder_folder(kind, folder):
    """Save a model that is no causal language model, with its tokenizer or processor."""
    import tokenizers
    import transformers

    tiny(kind, torch.float32).save_pretrained(folder)
    if kind in ("vit", "resnet"):
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    elif kind == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    else:
        tokenizer = word_tokenizer(pad_token="w0", model_max_length=64)
        template = tokenizers.processors.TemplateProcessing("w1 $A w2", special_tokens=[("w1", 1), ("w2", 2)])
        tokenizer.backend_tokenizer.post_processor = template
        tokenizer.save_pretrained(folder)
    return folder
