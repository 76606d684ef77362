"""Resuming from the last whole checkpoint, when the process may have died in the middle of a save."""

import json
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR


def last_whole_checkpoint(output_dir: str) -> str:
    steps = {}
    for state in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"):
        try:
            steps[str(state.parent)] = json.loads(state.read_bytes())["global_step"]
        except json.JSONDecodeError:
            continue
    if not steps:
        raise FileNotFoundError(f"{output_dir} holds no whole checkpoint to resume from.")
    return max(steps, key=steps.__getitem__)


class ResumingTrainer(Trainer):
    """A checkpoint counts as whole once it has a readable trainer state, so that file is made the last to appear."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(self.args.output_dir)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)  # an earlier run's
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()
