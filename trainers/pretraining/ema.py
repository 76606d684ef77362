"""An exponential moving average of the weights, in CPU memory, which previews the model after its decay (§3.2.3).

Weights stay as they are from one optimizer step to the next. So a thread reads them in place while the next step's
forward and backward passes run, and training waits for it only just before it changes them again.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback

from mla_moe.modeling.parallel import part_of
from mla_moe.modeling.parallel.plans import local_tensor

EMA_FOLDER = "ema"


class EMACallback(TrainerCallback):
    """Updates the EMA after each step. It averages the routing biases too, so it must follow their callback."""

    def __init__(self, model: PreTrainedModel, decay: float) -> None:
        self.model, self.decay = model, decay
        self.part = part_of(model)
        self.weights = model.state_dict if self.part is None else self.part.tensors
        self.average = {
            name: weight.detach().to("cpu", torch.float32, copy=True) for name, weight in self.weights().items()
        }
        # On the training stream, a GPU's copies would hold up its kernels.
        self.copies = torch.cuda.Stream(model.device) if model.device.type == "cuda" else None
        self.worker = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.copies is not None:
            self.copies.wait_stream(torch.cuda.current_stream(self.model.device))
        # A short memory at first, or the random initial weights would linger.
        decay = min(self.decay, state.global_step / (state.global_step + 9))
        self.pending = self.worker.submit(self._update, self.weights(), decay)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.wait()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.wait()

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.result()

    def _update(self, weights: dict[str, Tensor], decay: float) -> None:
        with torch.cuda.StreamContext(self.copies):
            for name, average in self.average.items():
                # In NumPy, since torch would start a second pool of threads to compete with training's.
                values = local_tensor(average).numpy()
                values += (1 - decay) * (local_tensor(weights[name]).cpu().float().numpy() - values)

    def save(self, folder: Path) -> None:
        self.wait()
        self.model.save_pretrained(folder, state_dict=dict(self.average))

    def load(self, folder: Path) -> None:
        self.wait()
        if self.part is not None:
            self.part.load(folder, into=self.average)
        else:
            self.average = type(self.model).from_pretrained(folder, dtype=torch.float32).state_dict()
