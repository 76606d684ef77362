"""Tiny models at odd sizes. Their weights are large, since at std 0.02 errors in RoPE and scaling hide."""

import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3ForCausalLM as StockForCausalLM

from mla_moe import MlaMoeConfig, MlaMoeForCausalLM

VOCABULARY = 103
FIELDS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 44,
    "intermediate_size": 52,
    "moe_intermediate_size": 20,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "n_shared_experts": 2,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "q_lora_rank": 23,
    "kv_lora_rank": 19,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "num_nextn_predict_layers": 2,
    "initializer_range": 0.2,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}


def config(**fields):
    return MlaMoeConfig(**FIELDS | fields)


def randomized(model):
    """Move the norms and biases off their initial values, so that a test notices if one is ignored."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor.add_(torch.randn_like(tensor), alpha=0.2)
    return model.eval()


def model(**fields):
    torch.manual_seed(0)
    return randomized(MlaMoeForCausalLM(config(**fields)))


def stock(folder, **options):
    return StockForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def padded(rows, side):
    """`input_ids` and `attention_mask` for rows of unequal length."""
    pad = torch.nn.utils.rnn.pad_sequence
    masks = [torch.ones_like(row) for row in rows]
    return {"input_ids": pad(rows, True, 2, side), "attention_mask": pad(masks, True, 0, side)}


def packed(rows):
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return {"input_ids": torch.cat(rows)[None], "position_ids": positions[None]}


def tokenizer():
    """One token per character, with a chat template."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", "<pad>", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def dense(folder, model_type="llama", **fields):
    """A saved Llama-style model, with its tokenizer."""
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
    shared = "vocab_size num_hidden_layers initializer_range bos_token_id eos_token_id pad_token_id"
    fields = {name: FIELDS[name] for name in shared.split()} | sizes | fields
    torch.manual_seed(0)
    source = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields)))
    source.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return source
