"""Builds the tokenizer and the model that a run starts from, and checks the corpus before training."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import psutil
import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.presets import PRESETS
from mla_moe.modeling.parallel import loading_hollow, new_placeholder_model
from mla_moe.tokenization.documents import DocumentEncoder, plain_ids
from mla_moe.tokenization.fim import has_fim_tokens
from mla_moe.tokenization.training import train_tokenizer
from mla_moe.trainers.data.sources import Source
from mla_moe.trainers.parallel import LARGEST_BUILT_WHOLE, layout_of
from mla_moe.trainers.pretraining.config import PretrainConfig

logger = logging.getLogger(__name__)

_FIM_RATE = 0.1
_SAMPLE_CHARACTERS_PER_TOKEN = 2048
_GIB = 2**30


def model_config(args: PretrainConfig) -> MlaMoeConfig:
    assert not isinstance(args.model_init_kwargs, str)
    changes = dict(args.model_init_kwargs or {})
    dtype = changes.pop("dtype", "auto")
    if unknown := [name for name in changes if not hasattr(MlaMoeConfig(), name)]:
        raise ValueError(f"model_init_kwargs has {', '.join(unknown)}, which the model's config lacks.")
    if args.extend:
        config = _with_yarn(MlaMoeConfig.from_pretrained(args.extend, **changes), args)
    else:
        config = PRESETS[args.preset].model_config(**{"max_position_embeddings": args.max_length} | changes)
    config.dtype = torch.float32 if dtype == "auto" else getattr(torch, str(dtype).removeprefix("torch."))
    (layout := layout_of(args)).check(config, args.world_size)
    if layout.is_data_parallel or args.device.type == "cpu":
        _refuse_oversized(config, args)
    return config


def _with_yarn(config: MlaMoeConfig, args: PretrainConfig) -> MlaMoeConfig:
    """Both stages use the same scaling, and it is saved as V3's is (§4.3)."""
    rope, length = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] != "default":
        raise ValueError(f"{args.extend} already scales its positions, with {rope['rope_type']}.")
    if length != args.max_length:
        raise ValueError(
            f"{args.extend} has a context of {length} tokens, but max_length is {args.max_length}. "
            "Give the preset and max_length that it was trained with."
        )
    assert args.yarn_factor is not None
    yarn = {"factor": float(args.yarn_factor), "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
    config.rope_parameters = rope | yarn | {"rope_type": "yarn", "original_max_position_embeddings": length}
    config.max_position_embeddings = round(length * args.yarn_factor)
    return config


def _size(config: MlaMoeConfig) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def _refuse_oversized(config: MlaMoeConfig, args: PretrainConfig) -> None:
    parameters = _size(config)
    # The model is built on the CPU. To train it there takes a gradient and two moments too.
    needed = parameters * (16 if args.device.type == "cpu" else config.dtype.itemsize)
    if needed > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"A model of {parameters / 1e9:,.1f}B parameters needs at least {needed / _GIB:,.0f} GiB of memory, and "
            f"this machine has {memory / _GIB:,.0f} GiB. Choose a smaller preset."
        )


def _sample(sources: Sequence[Source], characters: int, seed: int) -> Iterator[str]:
    total = sum(source.weight for source in sources)
    for source in sources:
        wanted = characters * source.weight / total
        for text, _ in source.documents(seed):
            yield text
            if (wanted := wanted - len(text)) <= 0:
                break


def new_tokenizer(sources: Sequence[Source], vocab_size: int, seed: int) -> PreTrainedTokenizerBase:
    """Trained on a sample with the sources' mix, whose size does not grow with the corpus."""
    sample = _sample(sources, _SAMPLE_CHARACTERS_PER_TOKEN * vocab_size, seed)
    return train_tokenizer(tqdm(sample, "Training a tokenizer", unit=" documents"), vocab_size)


def document_encoder(tokenizer: PreTrainedTokenizerBase, args: PretrainConfig) -> DocumentEncoder:
    fim_rate = _FIM_RATE if args.fim_rate is None else args.fim_rate
    if args.fim_rate is None and not has_fim_tokens(tokenizer):
        logger.warning("The tokenizer lacks DeepSeek's FIM tokens, so the model will not learn to fill in a middle.")
        fim_rate = 0
    return DocumentEncoder(tokenizer, fim_rate, args.newline_split_rate)


def refuse_small_corpus(sources: Sequence[Source], tokenizer: PreTrainedTokenizerBase, step_tokens: int) -> None:
    """Reads no more than one step's worth, and one document of each source."""
    tokens = 0
    for source in sources:
        before = tokens
        for text, _ in source.documents():
            if (tokens := tokens + len(plain_ids(tokenizer, text)) + 1) >= step_tokens:
                break
        if tokens == before:
            raise ValueError(f"{source.name} is empty: it holds no text.")
    if tokens < step_tokens:
        raise ValueError(
            f"The corpus is too small: it has {tokens:,} tokens, and one batch takes {step_tokens:,}. "
            "Add text, or lower batch_size or max_length."
        )


def first_model(config: MlaMoeConfig, tokenizer: PreTrainedTokenizerBase, args: PretrainConfig) -> PreTrainedModel:
    if (size := max(tokenizer.get_vocab().values()) + 1) > config.vocab_size:
        raise ValueError(
            f"The tokenizer has {size:,} tokens, but the model's vocabulary has {config.vocab_size:,}. Choose a "
            f"""larger preset, or set model_init_kwargs to '{{"vocab_size": {size}}}'."""
        )
    is_spread = not layout_of(args).is_data_parallel
    if args.extend:
        with loading_hollow() if is_spread else nullcontext():
            return AutoModelForCausalLM.from_pretrained(args.extend, config=config, dtype=config.dtype)
    config.update({name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")})
    if is_spread and _size(config) > LARGEST_BUILT_WHOLE:
        return new_placeholder_model(config)
    set_seed(args.seed)
    return AutoModelForCausalLM.from_config(config)
