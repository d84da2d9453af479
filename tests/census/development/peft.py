import peft
import transformers

from muon_core.matrix import Matrix
from tests.census.development._support import VOCABULARY, tokens
from tests.census.specimen import Torch, specimen

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def logits(model, text):
    return model(input_ids=text).logits


def adapted(config, base=None):
    base = base or transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    return Torch(peft.get_peft_model(base, config), tokens(), forward=logits)


@specimen(labels={"*.embed_tokens.*": "adamw", "*.lm_head.*": "adamw", "*": "muon"})
def lora():
    targets = ["embed_tokens", "q_proj", "v_proj", "down_proj", "lm_head"]
    return adapted(peft.LoraConfig(target_modules=targets))


@specimen(labels={"*.classifier.*": "adamw", "*": "muon"})
def dora_classifier():
    base = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    return adapted(peft.LoraConfig(task_type="SEQ_CLS", use_dora=True), base)


@specimen(
    labels={
        "*.experts.*lora_A.*": Matrix(1, 0, split=8),
        "*.experts.*lora_B.*": Matrix(0, 1, split=8, interleave=8),
        "*": "muon",
    }
)
def lora_on_experts():
    base = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=2)
    )
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return adapted(peft.LoraConfig(target_modules=["q_proj"], target_parameters=targets), base)


@specimen(labels={"*": "muon"})
def loha():
    return adapted(peft.LoHaConfig(target_modules=["q_proj", "v_proj"]))


@specimen(labels={"*.embedding.*": "adamw", "*": "muon"})
def prefix_tuning():
    settings = {"num_virtual_tokens": 20, "prefix_projection": True, "encoder_hidden_size": 128}
    return adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", **settings))
