"""What each rank does for parallel/test_relatives.py."""

import rank_training
import tiny
import transformers
from transformers.distributed import DistributedConfig

IDS = tiny.tokens(1, 9)
# Each folder that transformers' own tensor parallelism loads, and the class that it asks for.
PLANNED = {
    "youtu": "AutoModelForCausalLM",
    "sarvam_mla": "DeepseekV3ForCausalLM",
    "wrapper": "AutoModelForImageTextToText",
}


def run(root, trainings):
    for name, settings in trainings.items():
        rank_training.train(root / f"{name} before", root / name, **settings)
    options = {"distributed_config": DistributedConfig(tp_size=2), "experts_implementation": "eager"}
    models = {
        name: getattr(transformers, loader).from_pretrained(root / name, **options) for name, loader in PLANNED.items()
    }
    return {name: model(IDS).logits.detach() for name, model in models.items()}
