"""The model: its ops, layers, losses and Hugging Face classes."""
