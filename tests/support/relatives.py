"""Tiny models of the types that `RelativeConfig` serves, ours and stock."""

import copy

import tiny
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

# Stock's MiniCPM3 needs heads that divide the hidden size, and its grouped matmul aligned widths.
_SHARED = tiny.FIELDS | {"hidden_size": 48, "num_nextn_predict_layers": 0}
_LLAMA_4_YARN = {
    "rope_type": "yarn",
    "factor": 1024.0,
    "original_max_position_embeddings": 4,
    "llama_4_scaling_beta": 0.5,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# With few heads, many scores would be exactly zero, and tie.
_INDEXER = {"index_n_heads": 35, "index_head_dim": 11, "index_topk": 5}
FIELDS = {
    "sarvam_mla": {},
    "youtu": {},
    "minicpm3": {"dim_model_base": 16, "scale_emb": 3},
    "axk1": {},
    "mistral4": {"qk_nope_head_dim": 6, "rope_parameters": _LLAMA_4_YARN, "max_position_embeddings": 4096},
    "deepseek_v32": _INDEXER,
    "glm_moe_dsa": _INDEXER | {"indexer_types": ["full", "shared", "full"]},
}


def fields_of(model_type, **fields):
    return copy.deepcopy(_SHARED | FIELDS[model_type] | fields)


def model(model_type, **fields):
    """With an MTP module."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **fields_of(model_type, **{"num_nextn_predict_layers": 1} | fields))
    return tiny.randomized(AutoModelForCausalLM.from_config(config))


def stock_class(model_type):
    return type(AutoConfig.for_model(model_type)).stock_model_class("ForCausalLM")


def stock_config(model_type, **fields):
    return type(AutoConfig.for_model(model_type))._stock_class()(**fields_of(model_type, **fields))


def stock(model_type, **fields):
    torch.manual_seed(0)
    return tiny.randomized(stock_class(model_type)(stock_config(model_type, experts_implementation="eager", **fields)))


def wrapper(**fields):
    """Mistral 4 with a vision tower, all stock. Token 0 stands for a part of an image."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision |= {"head_dim": 8, "image_size": 8, "patch_size": 2}
    text = stock_config("mistral4", **fields)
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, image_token_index=0)
    return tiny.randomized(transformers.Mistral3ForConditionalGeneration(config))
