"""Tiny models of real architectures, and a Trainer for them."""

import tokenizers
import torch
import transformers as tf

from muon_torch import hf

VOCAB, LENGTH = 50, 12

# Width 32 and 4 heads of 8 throughout. Other sizes differ, so that a shape names its matrix.
_TOKENS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_BLOCK = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
_TEXT = _TOKENS | _BLOCK
_GQA = _TEXT | dict(num_key_value_heads=2, head_dim=8)
_MOE = _GQA | dict(num_experts_per_tok=2)
_GPT = _TOKENS | dict(n_embd=32, n_layer=1, n_head=4, n_positions=LENGTH)
_GPT |= dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
_LATENT = _TEXT | dict(num_key_value_heads=4, q_lora_rank=20, kv_lora_rank=12, v_head_dim=10)
_LATENT |= dict(qk_nope_head_dim=6, qk_rope_head_dim=4, first_k_dense_replace=0)
_LATENT |= dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
_LATENT |= dict(moe_intermediate_size=24)
_ENCODER = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
_QWEN_MOE = dict(num_experts=3, moe_intermediate_size=24, shared_expert_intermediate_size=40)

ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", _GPT),
    "llama": ("LlamaForCausalLM", _GQA),
    "phi3": ("Phi3ForCausalLM", _GQA),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _MOE | _QWEN_MOE),
    "qwen3": ("Qwen3ForCausalLM", _GQA),
    "mixtral": ("MixtralForCausalLM", _MOE | dict(num_local_experts=3)),
    "gpt_oss": ("GptOssForCausalLM", _MOE | dict(num_local_experts=3, sliding_window=4)),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _LATENT),
    "gpt_neox": ("GPTNeoXForCausalLM", _TEXT),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", _GPT),
    "falcon": (
        "FalconForCausalLM",
        _TEXT | dict(new_decoder_architecture=True, num_kv_heads=2),
    ),
    "bloom": ("BloomForCausalLM", _TOKENS | dict(hidden_size=32, n_layer=1, n_head=4)),
    "codegen": ("CodeGenForCausalLM", _GPT | dict(rotary_dim=4)),
    "mamba": ("MambaForCausalLM", _TOKENS | dict(hidden_size=32, num_hidden_layers=1)),
    "llama4": ("Llama4ForCausalLM", _MOE | dict(num_local_experts=3)),
    "bert": ("BertForMaskedLM", _TEXT | _ENCODER),
    "modernbert": ("ModernBertForMaskedLM", _TEXT | dict(cls_token_id=1, sep_token_id=2)),
    "t5": (
        "T5ForConditionalGeneration",
        dict(vocab_size=VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
        | dict(dropout_rate=0.0, decoder_start_token_id=0),
    ),
    "vit": ("ViTForImageClassification", _BLOCK | dict(image_size=8, patch_size=4, num_labels=5)),
    "resnet": (
        "ResNetForImageClassification",
        dict(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=5),
    ),
}


def build(architecture, **overrides):
    class_name, config = ARCHITECTURES[architecture]
    cls = getattr(tf, class_name)
    torch.manual_seed(0)
    return cls(cls.config_class(**config | overrides))


def save(architecture, folder, **special):
    """Stores a random model with a tokenizer of single characters."""
    vocabulary = {chr(code): code for code in range(128)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tf.PreTrainedTokenizerFast(tokenizer_object=characters, **special).save_pretrained(folder)
    build(architecture, vocab_size=128).save_pretrained(folder)
    return str(folder)


def excite(model):
    """Gives the model large logits that differ between heads, and biases that matter."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def examples(count, padded=False):
    tokens = torch.randint(3, VOCAB, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    lengths = [LENGTH - 1 - index % 5 if padded else LENGTH for index in range(count)]
    return [
        dict(input_ids=row, labels=row, attention_mask=(torch.arange(LENGTH) < length).long())
        for row, length in zip(tokens, lengths, strict=True)
    ]


def batch(rows):
    return tf.default_data_collator(rows)


def arguments(folder, **overrides):
    settings = dict(max_steps=1, per_device_train_batch_size=4, lr_scheduler_type="constant")
    settings |= dict(use_cpu=True, save_strategy="no", disable_tqdm=True, logging_steps=1)
    return tf.TrainingArguments(str(folder), **settings | overrides)


def trainer(model, args, rows, *callbacks, **options):
    return tf.Trainer(
        model,
        args,
        train_dataset=rows,
        optimizer_cls_and_kwargs=hf.optimizer(args, **options),
        callbacks=list(callbacks),
    )


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
