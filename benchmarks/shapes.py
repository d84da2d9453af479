"""The hidden weights of typical models, as dotted names and (out, in) or (experts, out, in)."""

Shapes = dict[str, tuple[int, ...]]


def gpt2(layers: int = 12, width: int = 768) -> Shapes:
    """Returns GPT-2's blocks, with fused q, k and v. The defaults are GPT-2 small."""
    block: Shapes = {
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.up": (4 * width, width),
        "mlp.down": (width, 4 * width),
    }
    return _repeat(block, layers)


def llama(
    layers: int = 4, width: int = 512, hidden: int = 1792, heads: int = 8, kv_heads: int = 2
) -> Shapes:
    """Returns Llama's blocks. The defaults keep Llama-3-8B's proportions at a size for a CPU."""
    mlp: Shapes = {
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    return _repeat(_attention(width, heads, kv_heads) | mlp, layers)


def llama3_1b(layers: int = 16) -> Shapes:
    """Returns the blocks of Llama-3.2-1B."""
    return llama(layers, width=2048, hidden=8192, heads=32, kv_heads=8)


def llama3_8b(layers: int = 32) -> Shapes:
    """Returns the blocks of Llama-3-8B."""
    return llama(layers, width=4096, hidden=14336, heads=32, kv_heads=8)


def llama3_8b_rest() -> Shapes:
    """Returns what AdamW trains in Llama-3-8B: the two tables and the gains."""
    gains: Shapes = _repeat({"attn_norm": (4096,), "mlp_norm": (4096,)}, 32)
    tables: Shapes = dict.fromkeys(["embed.weight", "lm_head.weight"], (128256, 4096))
    return gains | tables | {"norm.weight": (4096,)}


def mixture_of_experts(
    layers: int = 2, width: int = 512, hidden: int = 192, experts: int = 16
) -> Shapes:
    """Returns blocks with grouped-query attention and narrow experts, stacked on the first axis."""
    mlp: Shapes = {
        "experts.gate_proj": (experts, hidden, width),
        "experts.up_proj": (experts, hidden, width),
        "experts.down_proj": (experts, width, hidden),
    }
    return _repeat(_attention(width, heads=8, kv_heads=2) | mlp, layers)


def many_small(layers: int = 64, width: int = 64) -> Shapes:
    """Returns a deep and narrow GPT-2, whose step costs overhead rather than arithmetic."""
    return gpt2(layers, width)


def _attention(width: int, heads: int, kv_heads: int) -> Shapes:
    kv_width = width // heads * kv_heads
    return {
        "attn.q_proj": (width, width),
        "attn.k_proj": (kv_width, width),
        "attn.v_proj": (kv_width, width),
        "attn.o_proj": (width, width),
    }


def _repeat(block: Shapes, layers: int) -> Shapes:
    return {
        f"blocks.{layer}.{name}.weight": shape
        for layer in range(layers)
        for name, shape in block.items()
    }
