"""The operators of aten whose operands and result shapes say all that routing needs."""

import re

from muon_core.tracing import Op

# Each word is a regular expression for a whole name. The first match counts.
_NAMES = {
    Op.CONSTANT: r"\w+_like new_\w+ zero fill uniform random exponential bernoulli",
    Op.RESHAPE: """view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias clone _to_copy
        lift_fresh _to_dense _to_sparse\\w* _coalesced? _conj _neg_view wait_tensor""",
    Op.RESIZE: r"""slice narrow (unsafe_)?split(_with_sizes)? flip roll constant_pad_nd \w+_pad\dd
        _?upsample_\w+ (_adaptive_)?avg_pool\dd _fft_\w+""",
    Op.CONCATENATE: "cat slice_scatter block_diag",
    Op.ADD: "add lerp",
    Op.MULTIPLY: "mul div neg native_dropout",
    Op.RECTIFY: """relu relu6 gelu silu mish elu celu selu leaky_relu hardswish _prelu_kernel
        rrelu_with_noise threshold""",
    Op.SIGMOID: "sigmoid hardsigmoid",
    Op.EXP: "exp (_safe|_masked|_sparse)?_softmax",
    Op.ONE_HOT: "eq",
    Op.DETACH: "detach",
    Op.MIX: r"""glu _thnn_fused_(lstm|gru)_cell _scaled_dot_product\w+ _cdist_forward
        _euclidean_dist _?(flash|efficient|cudnn|flex)_attention\w*""",
    Op.CHOICE: "topk argsort argmax argmin kthvalue",
    Op.ENTRYWISE: r"""_log_softmax log_sigmoid_forward _?(log)?cum\w+ tri[lu] masked_fill rsub abs
        set complex polar copysign floor_divide xlogy heaviside [gl][et] ne normal renorm
        special_\w+ \w*fake_quantize\w+ _fused_moving_avg\w+
        linalg_(matrix_exp|householder_product|cross)""",
    Op.OTHER: r"""\w*max_(un)?pool\w+ \w+_loss\w* binary_cross_entropy\w* grid_sampler_\dd im2col
        col2im (pixel|channel)_(un)?shuffle diag_embed diagonal trace masked_select take
        _pack_padded_sequence segment_reduce _pdist_forward dist linalg_cholesky_ex""",
}
_PATTERNS = {op: re.compile("|".join(names.split())) for op, names in _NAMES.items()}


def kind(name: str) -> Op | None:
    """Returns what an operator does, if it is listed."""
    return next((op for op, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)
