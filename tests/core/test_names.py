"""The defaults on the names of well-known models, with no types or declarations to go by.

"+" marks a hidden matrix, and "-" what must stay away from Muon. A shape is (16, 16) unless given.
"""

import pytest

from muon_core.routing import MUON, Param, Router, names
from muon_core.routing.module_tree import ModuleTree

MODELS = {
    "GPT-2": """
        - transformer.wte.weight  - transformer.wpe.weight  - lm_head.weight
        + transformer.h.0.attn.c_attn.weight  + transformer.h.0.mlp.c_fc.weight
        - transformer.h.0.ln_1.weight  - transformer.ln_f.weight
        - transformer.h.0.attn.c_attn.bias=16
    """,
    "Llama": """
        - model.embed_tokens.weight  - model.norm.weight  - lm_head.weight  - score.weight
        + model.layers.0.self_attn.q_proj.weight  + model.layers.0.self_attn.o_proj.weight
        + model.layers.0.mlp.gate_proj.weight  - model.layers.0.post_attention_layernorm.weight
    """,
    "Meta's Llama": """
        - tok_embeddings.weight  - output.weight  + layers.0.attention.wo.weight
        + layers.0.feed_forward.w1.weight  - layers.0.ffn_norm.weight
    """,
    "GPT-NeoX": """
        - gpt_neox.embed_in.weight  - embed_out.weight
        + gpt_neox.layers.0.attention.query_key_value.weight
    """,
    "OPT": """
        - model.decoder.embed_positions.weight  + model.decoder.layers.0.fc1.weight
    """,
    "Mixtral": """
        - layers.0.block_sparse_moe.gate.weight=1,16
        + layers.0.block_sparse_moe.experts.0.w1.weight
    """,
    "Qwen MoE and DeepSeek-V3": """
        - layers.1.mlp.gate.weight=4,16  + layers.1.mlp.experts.gate_up_proj=4,32,16
        + layers.1.mlp.shared_experts.gate_proj.weight
        + layers.1.self_attn.kv_a_proj_with_mqa.weight
        - layers.1.self_attn.q_a_layernorm.weight  - layers.1.mlp.gate.e_score_correction_bias
    """,
    "gpt-oss": """
        - layers.0.mlp.router.weight  + layers.0.mlp.experts.down_proj
        - layers.0.mlp.experts.gate_up_proj_bias
    """,
    "Switch Transformer": """
        - encoder.block.1.layer.1.mlp.router.classifier.weight
        + encoder.block.1.layer.1.mlp.experts.expert_0.wi.weight
    """,
    "torchtitan's MoE": """
        - layers.0.moe.router.gate.weight  + layers.0.moe.experts.w1
    """,
    "Megatron": """
        - embedding.word_embeddings.weight  - output_layer.weight=50,16
        + decoder.layers.0.self_attention.linear_qkv.weight
        - decoder.layers.0.self_attention.linear_qkv.layer_norm_weight
    """,
    "a gated MLP with short names": """
        + blocks.0.mlp.gate.weight  + blocks.0.mlp.up.weight
        + blocks.1.moe.experts.0.gate.weight  + blocks.1.moe.experts.0.up.weight
    """,
    "a gated expert with Mixtral's other names": """
        + moe.experts.0.gate.weight  + moe.experts.0.w_up.weight  + moe.experts.0.w_down.weight
    """,
    "BERT": """
        - bert.embeddings.word_embeddings.weight  - bert.embeddings.token_type_embeddings.weight
        - bert.embeddings.LayerNorm.weight  - cls.predictions.decoder.weight=50,16
        - classifier.weight
        + bert.encoder.layer.0.attention.output.dense.weight  + bert.pooler.dense.weight
        + bert.encoder.layer.0.output.dense.weight  + cls.predictions.transform.dense.weight
        - qa_outputs.weight=2,16  - cls.seq_relationship.weight=2,16
    """,
    "T5": """
        - shared.weight=50,16
        - encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight
        + encoder.block.0.layer.0.SelfAttention.o.weight
        + encoder.block.0.layer.1.DenseReluDense.wi_0.weight
    """,
    "Whisper": """
        - model.encoder.embed_positions.weight  - proj_out.weight=50,16
        + model.encoder.layers.0.self_attn.out_proj.weight
    """,
    "Mamba": """
        - backbone.embeddings.weight  + backbone.layers.0.mixer.in_proj.weight
        - backbone.layers.0.mixer.A_log
    """,
    "timm's ViT and Swin": """
        - cls_token  - pos_embed  - reg_token  - head.weight  - head.fc.weight=10,16
        + blocks.0.attn.qkv.weight  + blocks.0.mlp.fc1.weight  - blocks.0.ls1.gamma
        - layers.0.blocks.0.attn.relative_position_bias_table
    """,
    "torchvision's ViT": """
        - class_token  - encoder.pos_embedding  - heads.head.weight
        + encoder.layers.encoder_layer_0.self_attention.in_proj_weight
    """,
    "ResNet": """
        + layer1.0.conv1.weight=8,8,3,3  - layer1.0.bn1.weight  - fc.weight=10,8
    """,
    "CLIP": """
        - positional_embedding  - token_embedding.weight  - visual.class_embedding
        + visual.transformer.resblocks.0.mlp.c_proj.weight
    """,
    "DiT": """
        - y_embedder.embedding_table.weight  + t_embedder.mlp.0.weight
        + blocks.0.adaLN_modulation.1.weight
    """,
    "a diffusers transformer, whose norms hold linear layers": """
        + transformer_blocks.0.norm1.linear.weight  + transformer_blocks.0.attn.to_out.0.weight
    """,
    "a transformer with one module for each head": """
        + blocks.0.sa.heads.0.key.weight  + blocks.0.attn.head.0.query.weight
        + blocks.0.attn.head_1.value.weight  + blocks.0.ffwd.fc.weight
        - token_embedding_table.weight  - position_embedding_table.weight
    """,
    "an attention module named for its heads": """
        + layers.0.multi_head.query.weight  + layers.0.attention.output.weight
    """,
    "modded-nanogpt": """
        - embed.weight  - value_embeds.0.weight  + blocks.0.attn.qkv_w  - lm_head.weight
    """,
    "LoRA": """
        + base_model.model.layers.0.self_attn.q_proj.lora_A.default.weight
        - base_model.model.embed_tokens.lora_embedding_A.default
        - base_model.model.lm_head.modules_to_save.default.weight
        - base_model.model.embed_tokens.modules_to_save.default.weight
    """,
    "Flax Linen": """
        - Embed_0.embedding  + Block_0.Dense_1.kernel  - Block_0.LayerNorm_0.scale
        + Block_0.MultiHeadDotProductAttention_0.out.kernel
        - Block_0.MultiHeadDotProductAttention_0.query.bias  - posembed_input.pos_embedding
    """,
    "MaxText": """
        - token_embedder.embedding  - decoder.logits_dense.kernel  + decoder.layers.mlp.wi_0.kernel
        - decoder.layers.pre_self_attention_layer_norm.scale
        - decoder.layers.MoeBlock_0.gate.kernel=16,4  + decoder.layers.MoeBlock_0.wi_0
    """,
    "Gemma in Flax": """
        - embedder.input_embedding  + layer_0.attn.q_einsum.w  + layer_0.mlp.gating_einsum
        - layer_0.pre_ffw_norm.scale
    """,
    "Haiku": """
        - transformer/embed.embeddings  + transformer/linear_1.w  - transformer/linear_1.b=2
        - transformer/layer_norm.offset  - transformer/logits.w
    """,
    "Heads and routers that wrap a layer": """
        - LMHead_0.Dense_0.kernel  - OutputHead_0.Dense_0.kernel  - mlp_head.layers.1.weight
        - TopKRouter_0.Dense_0.kernel  - moe.gate.linear.weight=4,16  - moe.gating.kernel
        + Block_0.MultiHeadAttention_0.Head_0.Dense_0.kernel  + attn.head.0.q.kernel
        - lm_head.parametrizations.weight.original1  - model.output.kernel  - output_proj.kernel
    """,
    "Parameters with names of their own": """
        - embed.W_E  - unembed.W_U  - TokenEmbedding_0.table  - pe  - moe.w_gate=16,4
        - blocks.RMSNorm_0.g  - layers.attn.sinks  + blocks.0.mlp.W_in  + w  + a  + b
    """,
    "Stacked gains": "- layers.rms1.weight  - layers.pre.weight  - layers.pre.bias",
    "Equinox": """
        - token_embedder.weight  + layers.0.attention.query_proj.weight  + mlp.layers.0.weight
    """,
}


@pytest.mark.parametrize("listing", MODELS.values(), ids=MODELS)
def test_names_keep_exactly_the_right_parameters_from_muon(listing):
    words, shapes, hidden = listing.split(), {}, set()
    for mark, entry in zip(words[::2], words[1::2], strict=True):
        name, _, shape = entry.partition("=")
        shapes[name] = tuple(map(int, (shape or "16,16").split(",")))
        if mark == "+":
            hidden.add(name)
    is_jax = any(name.endswith((".kernel", ".w")) for name in shapes)
    routes = Router().route([Param(*item, "float32", is_jax) for item in shapes.items()])
    assert {route.param.name for route in routes if route.rule == MUON} == hidden


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("wte.weight", names.EMBEDDING),
        ("lm_head.weight", names.HEAD),
        ("lm_head.bias", names.BIAS),
        ("mlp.router.kernel", names.ROUTER),
        ("embeddings.LayerNorm.weight", names.GAIN),
        ("embed_norm.weight", names.GAIN),
    ],
)
def test_the_role_tells_what_decays_from_what_does_not(name, role):
    assert names.role(name, ModuleTree({name: (8, 8)})) == role
