"""Trains the MTP modules as a draft model for speculative decoding, on the model's own replies.

Beside each next token, a module learns the trunk's hidden state there, as in EAGLE (arXiv 2401.15077). Its own output
then looks like its input, so that the draft tokens after the first are good too. The trunk runs only once.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import get_linear_schedule_with_warmup

from mla_moe.modeling.batch.sequences import IGNORED, Sequences
from mla_moe.tokenization import Conversation, encode_chats

_GENERATION_BATCH, _BATCH = 96, 4
_LEARNING_RATE, _STATE_WEIGHT = 5e-4, 10.0


class _Example(NamedTuple):
    ids: Tensor
    labels: Tensor  # the ids of the reply
    states: Tensor


@torch.no_grad()
def _own_replies(model: Any, tokenizer: Any, chats: Sequence[Conversation], max_new_tokens: int) -> list[_Example]:
    examples, ends = list[_Example](), torch.tensor(model.generation_config.eos_token_id, device=model.device)
    for start in tqdm(range(0, len(chats), _GENERATION_BATCH), desc="Replies to draft", unit="batch"):
        prompts = encode_chats(tokenizer, list(chats[start : start + _GENERATION_BATCH])).to(model.device)
        ids = model.generate(**prompts, do_sample=False, max_new_tokens=max_new_tokens, use_cache=True, use_mtp=False)
        width = prompts["input_ids"].shape[1]
        is_end = torch.isin(ids[:, width:], ends).long()
        real = torch.cat([prompts["attention_mask"], is_end.cumsum(1) - is_end == 0], 1).bool()
        states = model.base_model(ids, real, use_cache=False, prompt_length=width).last_hidden_state
        labels = F.pad(ids[:, width:], (width, 0), value=IGNORED)
        examples += [_Example(*(each[row, real[row]] for each in (ids, labels, states))) for row in range(len(ids))]
    return examples


def fit_drafts(
    model: Any, tokenizer: Any, chats: Sequence[Conversation], steps: int = 1200, max_new_tokens: int = 128
) -> None:
    """Train the MTP modules alone and in place, so that more of their draft tokens are accepted.

    Args:
        model: A causal language model with MTP modules. In bf16, those alone are widened while they train.
        tokenizer: Its tokenizer, with a chat template.
        chats: The prompts. The hidden states of the model's greedy replies to them are held in memory.
        steps: Optimizer steps.
        max_new_tokens: The longest reply.
    """
    modules, dtype = model.base_model.layers[model.config.num_hidden_layers :], model.dtype
    if not (chats and modules and dtype in (torch.float32, torch.bfloat16)):
        raise ValueError("fit_drafts needs at least one chat, and a model in fp32 or bf16 that has MTP modules.")
    examples = _own_replies(model.eval(), tokenizer, chats, max_new_tokens)
    modules.float()
    with torch.autocast(model.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
        _train(model, examples, steps)
    modules.to(dtype)


def _train(model: Any, examples: list[_Example], steps: int) -> None:
    backbone, parameters, rng = model.base_model, list(model.base_model.mtp_parameters()), random.Random(0)
    # The whole head would cost more than the modules. Learning the state keeps the other tokens down.
    vocabulary = torch.cat([example.ids for example in examples]).unique()
    head = model.lm_head.weight.detach()[vocabulary] * backbone.logit_scale
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in tqdm(range(steps), desc="Fitting the drafts"):
        all_ids, all_labels, all_states = map(list, zip(*rng.choices(examples, k=_BATCH), strict=True))
        ids, states = pad_sequence(all_ids, True), pad_sequence(all_states, True).float()
        labels, sequences = pad_sequence(all_labels, True, IGNORED), Sequences(ids, None, None)
        losses = []
        for depth, output in enumerate(backbone.look_ahead(states, ids, sequences, detach=True), 1):
            targets = sequences.targets(labels, depth + 1)
            counted = targets != IGNORED
            guessed, wanted = output.last_hidden_state[counted], states.roll(-depth, 1)[counted]
            losses.append(F.cross_entropy(guessed @ head.T, torch.searchsorted(vocabulary, targets[counted])))
            losses.append(_STATE_WEIGHT * (guessed - wanted).square().sum() / wanted.square().sum())
        if (loss := torch.stack(losses).sum()).isfinite():  # a batch may be too short to have targets
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
