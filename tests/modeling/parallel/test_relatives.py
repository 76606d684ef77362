"""A step of V3's relatives under a layout, against one process."""

import pytest
import rank_relatives
import rank_training as job
import ranks
import relatives
import scaled
from torch.testing import assert_close

from mla_moe.modeling.parallel.layout import Layout

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
INDEXERS = {"indexer_types": ["full", "shared", "full", "full"], "indexer_loss_weight": 1.0}
STEP = job.SGD | {"max_steps": 1, "bias_update_speed": None}
# Each case's type, the fields of its config, and its layout.
CASES = {
    "axk1": ("axk1", {}, {"tensor_parallel": 2}),
    "mistral4": ("mistral4", {}, {"expert_parallel": 2}),
    "sparse, tensor": ("glm_moe_dsa", INDEXERS, {"tensor_parallel": 2}),
    "sparse, sharded": ("glm_moe_dsa", INDEXERS, {"sharded_parallel": 2}),
    "frozen indexers, data": ("deepseek_v32", {"indexer_loss_weight": 0}, {"max_steps": 2}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("relatives")


@pytest.fixture(scope="module")
def stock(root):
    fields = HEADS | {"vocab_size": 104}
    models = {name: relatives.stock(name, **fields) for name in ("youtu", "sarvam_mla")} | {
        "wrapper": relatives.wrapper(**fields)
    }
    for name, model in models.items():
        model.save_pretrained(root / name)
    return models


@pytest.fixture(scope="module")
def logits(root, stock):
    """Under transformers' plans. The same ranks train each case."""
    for name, (model_type, fields, _) in CASES.items():
        relatives.model(model_type, **HEADS, **fields).save_pretrained(root / f"{name} before")
    return ranks.run(2, rank_relatives.run, root, {name: STEP | layout for name, (_, _, layout) in CASES.items()})[0]


@pytest.mark.parametrize("name", rank_relatives.PLANNED)
def test_transformers_own_tensor_parallelism_still_works(stock, logits, name):
    assert_close(logits[name], stock[name](rank_relatives.IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_layout_saves_the_weights_of_one_process(root, logits, name):
    job.train(root / f"{name} before", root / "alone", **STEP | {"max_steps": CASES[name][2].get("max_steps", 1)})
    assert_close(scaled.stored(root / name), scaled.stored(root / "alone"), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("weight", "cause"), [(1.0, "indexer_loss_weight"), (0, "Layer 1 has no indexer")])
def test_a_pipeline_refuses_what_it_would_get_wrong(weight, cause):
    config = relatives.model("glm_moe_dsa", **HEADS, **INDEXERS | {"indexer_loss_weight": weight}).config
    with pytest.raises(ValueError, match=cause):
        Layout(pipeline_parallel=2).check(config, 2)
