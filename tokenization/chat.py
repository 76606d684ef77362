"""Chat prompts, ready for `generate()`."""

from transformers import BatchEncoding, PreTrainedTokenizerBase

Conversation = list[dict[str, str]]


def encode_chats(tokenizer: PreTrainedTokenizerBase, conversations: list[Conversation]) -> BatchEncoding:
    """Ids and a mask that end where each reply begins, padded on the left."""
    return tokenizer.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        padding=len(conversations) > 1,
        tokenizer_kwargs={"padding_side": "left"},
        return_tensors="pt",
    )
