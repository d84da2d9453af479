"""Megatron's own GPT on CPU ranks, with known gradients, beside the oracle on whole weights.

What is cut and what is a matrix is stated here by name, and shares nothing with muon_torch.
`python -m tests.trainers.megatron_trial` writes `STORED`, with a release's packages on the path.
"""

import contextlib
import functools
import logging
import multiprocessing
import queue
import re
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from muon_parity.checks import oracle_options
from muon_parity.oracle import Attention, Oracle, Rule, as_float64, relative_error
from muon_torch import Muon
from tests.torch_twin.ranks import run_on_ranks
from tests.torch_twin.trial import gaussian
from tests.trainers import stored

LIMIT, RATE, DECAY, THRESHOLD = 1e-5, 0.1, 0.1, 2.0
SIZES = {"hidden_size": 10, "ffn_hidden_size": 28, "kv_channels": 3, "num_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_query_groups": 2, "gated_linear_unit": True}
EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 12, "add_bias_linear": False}
STORED = stored.FOLDER / "megatron.pt"
STORED_MODEL = EXPERTS | {"num_layers": 1, "hidden_size": 5, "num_moe_experts": 2}
COLUMNS = r"(linear_qkv|linear_fc1|word_embeddings|output_layer|column|conv1d)\.(weight|bias)"
ROWS = r"(linear_proj|linear_fc2|row)\.weight"


def _on_cpu(function):
    def call(*args, **kwargs):
        return function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    return functools.wraps(function)(call)


def _all_gather(outputs, tensor, group=None):
    """NCCL gathers tensors of different sizes, and gloo does not."""
    outputs[dist.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


@functools.cache
def load_megatron():
    """Imports it, and has the CPU answer its calls to CUDA. Only a rank may call this."""
    with warnings.catch_warnings(action="ignore"):
        from megatron.core import parallel_state
        from megatron.core.dist_checkpointing.strategies import filesystem_async
    warnings.filterwarnings("ignore", module="megatron")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    kind = torch.Tensor.type
    torch.Tensor.type = lambda x, *to: kind(x, *to) if to else kind(x).replace(".", ".cuda.")
    torch.Tensor.cuda = lambda x, *_: x
    torch.tensor, torch.zeros = _on_cpu(torch.tensor), _on_cpu(torch.zeros)
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda: None
    torch.cuda.FloatTensor, dist.all_gather = torch.FloatTensor, _all_gather
    # It writes checkpoints from children, and would start one more that outlives the rank.
    multiprocessing.current_process().daemon = False
    filesystem_async._results_queue = queue.Queue()
    # Each layout would leave dozens of groups behind, whose threads keep polling.
    new_group = functools.cache(dist.new_group)
    parallel_state.create_group = lambda ranks, **_: new_group(tuple(ranks))
    return parallel_state


@contextlib.contextmanager
def parallel(tp=1, pp=1, ep=1, etp=None, virtual=None):
    """Yields the keywords of a `TransformerConfig` for these groups. The other ranks are copies."""
    state = load_megatron()
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": virtual,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    try:
        yield sizes
    finally:
        state.destroy_model_parallel()


def gpt(sizes, dtype=torch.float32, tied=False, **settings):
    """Returns this rank's chunks of the model."""
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    state = load_megatron()
    settings |= {"use_cpu_initialization": True, "pipeline_dtype": dtype}
    config = TransformerConfig(**SIZES | sizes | settings)
    chunks, virtual = [], config.virtual_pipeline_model_parallel_size
    for stage in range(virtual) if virtual else [None]:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, vp_stage=stage)
        spec.layer_norm = spec.layer_specs[0].submodules.input_layernorm
        ends = {
            "pre_process": state.is_pipeline_first_stage(False, stage),
            "post_process": state.is_pipeline_last_stage(False, stage),
        }
        model = GPTModel(
            config, spec, 20, 5, share_embeddings_and_output_weights=tied, vp_stage=stage, **ends
        )
        chunks.append(model.to(dtype))
    return chunks


def in_ddp(chunks, **settings):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    is_half = next(chunks[0].parameters()).itemsize == 2
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=is_half, **settings)
    return [DistributedDataParallel(chunk.config, config, chunk) for chunk in chunks]


class Whole:
    """The model that the chunks of all ranks are parts of. It gives them their first weights."""

    def __init__(self, chunks):
        self.config, self.params = chunks[0].config, {}
        for chunk in chunks:
            for name, param in chunk.named_parameters():
                self.params[self._global_name(chunk, name, param)] = param
        own = {}
        for name, param in self.params.items():
            dim, group = self._cutting(name)
            own[name] = [n * group.size() if a == dim else n for a, n in enumerate(param.shape)]
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, own)
        self.shapes = {name: tuple(shape) for some in every for name, shape in some.items()}
        self.start = {n: (0.1 * gaussian(x, n)).bfloat16().double() for n, x in self.shapes.items()}
        for name, param in self.params.items():
            param.data.copy_(self.cut(name, self.start[name]))

    def _global_name(self, chunk, name, param):
        if getattr(param, "shared", False):
            return "embedding.word_embeddings.weight"
        count = (self.config.num_moe_experts or 0) // self.config.expert_model_parallel_size
        first = count * load_megatron().get_expert_model_parallel_rank()
        name = re.sub(r"(?<=local_experts\.)\d+", lambda x: str(first + int(x[0])), name)
        layers = getattr(getattr(chunk, "decoder", None), "layers", None)
        return re.sub(r"(?<=layers\.)\d+", lambda x: str(layers[int(x[0])].layer_number - 1), name)

    def _cutting(self, name):
        state = load_megatron()
        dim = 0 if re.search(COLUMNS, name) else 1 if re.search(ROWS, name) else None
        if re.search(r"\b(local_)?experts", name):
            return dim, state.get_expert_tensor_parallel_group()
        return dim, state.get_tensor_model_parallel_group()

    def cut(self, name, whole):
        """Returns this rank's part of a whole tensor."""
        (dim, group), whole = self._cutting(name), torch.as_tensor(whole)
        if dim is None:
            return whole
        blocks = whole.chunk(2 if "linear_fc1" in name and self.config.gated_linear_unit else 1)
        return torch.cat([x.chunk(group.size(), dim)[group.rank()] for x in blocks])

    def rule(self, name):
        config = self.config
        if re.search("embeddings|output_layer|router|gate_weight|norm|bias|conv1d", name):
            return Rule("adamw", decay=len(self.shapes[name]) > 1)
        if "linear_qkv" in name:
            key, groups = config.kv_channels, config.num_query_groups
            queries = [key * config.num_attention_heads // groups] * 2
            split = (*queries[: 1 + config.attention_output_gate], key, key)
            return Rule(split=split, interleave=groups)
        return Rule(split=2 if "linear_fc1" in name and config.gated_linear_unit else 1)

    def oracle(self, **options):
        options = {"weight_decay": DECAY, "learning_rate": RATE} | options
        if options.pop("qk_clip", None):
            heads = self.config.num_attention_heads, self.config.num_query_groups
            options |= {"threshold": THRESHOLD, "attention": {}}
            for layer in self.max_logits(0):
                qkv = {name: 0 for name in self.shapes if name.startswith(f"{layer}.linear_qkv")}
                options["attention"][layer] = Attention(*heads, qkv=qkv, interleaved=True)
        rules = {name: self.rule(name) for name in self.shapes}
        return Oracle(dict(self.start), rules, **oracle_options(options))

    def max_logits(self, step, own=False):
        """Returns the maxima of all heads, or with `own` zeros for those of other ranks."""
        heads, found = self.config.num_attention_heads, {}
        group = load_megatron().get_tensor_model_parallel_group()
        is_ours = torch.arange(heads) * group.size() // heads == group.rank()
        for name in (f"decoder.layers.{i}.self_attention" for i in range(self.config.num_layers)):
            found[name] = 2 * gaussian((heads,), name, step).abs() * (is_ours | (not own))
        return found

    def gradients(self, step, scale=1.0):
        """Returns the whole gradients, and gives each parameter its part where Megatron would."""
        grads = {n: gaussian(x, n, step).bfloat16().double() for n, x in self.shapes.items()}
        for name, param in self.params.items():
            part = self.cut(name, grads[name]) * scale
            if hasattr(param, "main_grad"):
                param.main_grad.copy_(part)
            else:
                param.grad = part.to(param.dtype)
        return grads

    def assert_is(self, oracle):
        """Compares how far each weight, or its float32 copy, has moved."""
        for name, param in self.params.items():
            start, expected = self.cut(name, self.start[name]), self.cut(name, oracle.params[name])
            weight = getattr(param, "main_param", param).detach()
            assert torch.equal(weight.to(param.dtype), param)
            if weight.itemsize == 2:  # Other random bits would change half of the entries.
                near = (weight - expected).abs() <= expected.abs() / 2**7 + 1e-3
                differ = np.count_nonzero(weight != expected) if oracle.stochastic_rounding else 0
                assert near.all() and differ <= 1 + weight.numel() // 100, f"{name} differs"
            else:
                error = relative_error(weight - start, expected - start)
                assert error <= LIMIT, f"{name} is off by {error:.1e}"

    @contextlib.contextmanager
    def counting(self, **options):
        """Asserts that all ranks together multiply as much as one step on each matrix does."""
        with FlopCounterMode(display=False) as counter:
            yield
        total = torch.tensor(counter.get_total_flops())
        dist.all_reduce(total)
        rules = ((self.rule(name), shape) for name, shape in self.shapes.items())
        shapes = [x.shape for r, shape in rules if r.kind == "muon" for x in r.matrices(shape)]
        kept = options.get("dion_fraction"), options.get("diagnostics", False)
        once = sum(_flops(shape, *kept) for shape in shapes)
        # With both, the measuring may take in the lines that Dion left out, which costs more.
        assert all(kept) or total == once > 0, f"{total} operations, not {once}"


@functools.cache
def _flops(shape, dion_fraction, diagnostics):
    matrix = torch.zeros(shape, requires_grad=True)
    matrix.grad = gaussian(shape)
    optimizer = Muon([matrix], dion_fraction=dion_fraction, diagnostics=diagnostics)
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops()


def norm(grads, order=2):
    return np.linalg.norm(np.concatenate([as_float64(x).ravel() for x in grads.values()]), order)


def write_stored():
    with parallel() as sizes:
        chunks = gpt(sizes, **STORED_MODEL)
        whole, optimizer = Whole(chunks), Muon(chunks[0], RATE, weight_decay=DECAY)
        for step in range(stored.STEPS):
            whole.gradients(step)
            optimizer.step()
        weights = {name: x.detach() for name, x in whole.params.items()}
        torch.save({"model": weights, "optimizer": optimizer.state_dict()}, STORED)


if __name__ == "__main__":
    run_on_ranks(write_stored, 1)
