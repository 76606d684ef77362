"""From conversations to token ids."""

from mla_moe.tokenization.chat import Conversation, encode_chats

__all__ = ["Conversation", "encode_chats"]
