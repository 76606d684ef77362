"""The calls that interfaces.py times. Each function prepares one, untimed, and returns it.

Both sides run the same code, but for `score_text`, which transformers lacks: there the peer is the usual loop.
"""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
import transformers as hf
from harness import BEST_DTYPES, load, number_tokenizer
from peft import LoraConfig, get_peft_model

Call = Callable[[], object]


class Job(NamedTuple):
    side: str
    folder: Path
    rows: int
    tokens: int  # in the longest row
    new_tokens: int

    def fresh_model(self, auto_class: Any = hf.AutoModelForCausalLM, dtype: str | None = None, **fields: Any) -> Any:
        return load(self.side, self.folder, dtype or BEST_DTYPES[self.side], auto_class, pad_token_id=2, **fields)

    def model(self) -> Any:
        return _kept_model(self._replace(rows=0, tokens=0, new_tokens=0))

    def tokenizer(self) -> Any:
        return number_tokenizer(hf.AutoConfig.from_pretrained(self.folder).vocab_size)

    def texts(self, seed: int = 0) -> list[str]:
        """Their lengths fall evenly, from `tokens` towards a quarter of that."""
        ids = torch.randint(3, 1000, (self.rows, self.tokens), generator=torch.manual_seed(seed)).tolist()
        lengths = (self.tokens - 3 * self.tokens * row // (4 * self.rows) for row in range(self.rows))
        return [" ".join(map(str, own[:length])) for own, length in zip(ids, lengths, strict=True)]

    def batch(self, padding_side: str) -> Any:
        return self.tokenizer()(self.texts(), padding=True, padding_side=padding_side, return_tensors="pt")

    def settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 2}


_kept_model = functools.lru_cache(1)(Job.fresh_model)


def seconds_of(call: Call) -> float:
    """A call that returns a float has timed the part that counts."""
    start = time.perf_counter()
    result = call()
    return result if isinstance(result, float) else time.perf_counter() - start


class _StepClock(hf.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def loading(job: Job, dtype: str = "bfloat16") -> Call:
    return lambda: load(job.side, job.folder, dtype)


def saving(job: Job) -> Call:
    model = job.fresh_model(dtype="bfloat16")

    def call() -> None:
        with tempfile.TemporaryDirectory(dir=job.folder.parent) as folder:
            model.save_pretrained(folder)

    return call


def forward(job: Job, labels: bool = False, gradients: bool = False) -> Call:
    model, batch = job.model(), job.batch("right")
    if labels:
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return torch.set_grad_enabled(gradients)(lambda: model(**batch))


def backward(job: Job) -> Call:
    call = forward(job, labels=True, gradients=True)
    return lambda: (call().loss.backward(), job.model().zero_grad())


def packed_backward(job: Job) -> Call:
    """The rows lie end to end in one, as TRL's `padding_free` and `packing` have them."""
    model, documents = job.fresh_model().train(), job.tokenizer()(job.texts()).input_ids
    batch = hf.DataCollatorWithFlattening()([{"input_ids": ids} for ids in documents])
    return lambda: (model(**batch, use_cache=False).loss.backward(), model.zero_grad())


def own_loop(job: Job) -> Call:
    model, prompt = job.model(), job.batch("left").input_ids

    @torch.no_grad()
    def call() -> None:
        ids, cache = prompt, None
        for _ in range(job.new_tokens):
            output = model(ids, cache=cache, use_cache=True)
            ids, cache = output.logits[:, -1:].argmax(-1), output.cache

    return call


def generating(job: Job, model: Any = None, **options: Any) -> Call:
    return functools.partial((model or job.model()).generate, **job.batch("left"), **job.settings() | options)


def streaming(job: Job) -> Call:
    return generating(job, streamer=hf.TextIteratorStreamer(job.tokenizer()))


def with_adapter(job: Job) -> Call:
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return generating(job, get_peft_model(job.fresh_model(), config).eval())


def chat_pipeline(job: Job) -> Call:
    write = hf.pipeline("text-generation", job.model(), tokenizer=job.tokenizer(), batch_size=job.rows)
    chats = [[{"role": "user", "content": text}] for text in job.texts()]
    return lambda: write(chats, **job.settings())


def encoder_pipeline(job: Job, task: str, auto_class: Any) -> Call:
    run = hf.pipeline(task, job.fresh_model(auto_class), tokenizer=job.tokenizer(), batch_size=job.rows)
    return functools.partial(run, job.texts())


def scoring(job: Job) -> Call:
    model, tokenizer, texts = job.model(), job.tokenizer(), job.texts()
    if job.side == "mla-moe":
        from mla_moe.evaluation import score_text

        return lambda: score_text(model, tokenizer, texts)

    @torch.no_grad()
    def call() -> None:
        for text in texts:
            ids = tokenizer(text, return_tensors="pt").input_ids
            model(ids, labels=ids, use_cache=False)

    return call


def training(job: Job, kind: str) -> Call:
    """One step of a stock trainer, without the start of `train()`. Both sides have the peer's dtype."""
    import trl

    datasets.disable_progress_bars()
    dtype, tokenizer = BEST_DTYPES["transformers"], job.tokenizer()
    columns = {"chosen": job.texts(), "rejected": job.texts(seed=1)}
    if kind == "plain":
        trainer_class, config_class, model = hf.Trainer, hf.TrainingArguments, job.fresh_model(dtype=dtype)
        columns = dict(tokenizer(job.texts()))
        extra = {"data_collator": hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    elif kind == "dpo":
        trainer_class, config_class, model = trl.DPOTrainer, trl.DPOConfig, job.fresh_model(dtype=dtype)
        columns, extra = columns | {"prompt": ["3 4 5 "] * job.rows}, {}
    else:
        trainer_class, config_class, extra = trl.RewardTrainer, trl.RewardConfig, {}
        model = job.fresh_model(hf.AutoModelForSequenceClassification, dtype, num_labels=1)
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "activation_checkpointing": False}
    args = config_class(tempfile.gettempdir(), per_device_train_batch_size=job.rows, max_steps=1, bf16=False, **quiet)
    data = datasets.Dataset.from_dict(columns)
    trainer = trainer_class(model, args=args, train_dataset=data, processing_class=tokenizer, **extra)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.add_callback(clock := _StepClock())

    def call() -> float:
        trainer.train()
        return clock.seconds

    return call
