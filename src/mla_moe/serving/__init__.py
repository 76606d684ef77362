"""An OpenAI-compatible server: continuous batching over the decoder that `generate()` uses (§3.4).

The main thread runs the model: engine, scheduler, memory, prefixes, sampler. Another answers HTTP: gate, app, orders,
service, replies, text. They share nothing but messages.
"""
