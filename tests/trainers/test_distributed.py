import ranks
import runs
import tiny
import two_ranks
from torch.testing import assert_close


def test_two_ranks_agree_with_each_other_and_with_one(folder, common, tmp_path):
    first, second = ranks.run(2, two_ranks.weights_after_training, str(folder), tmp_path / "run")
    assert_close(first, second, atol=0, rtol=0)

    for name, data in (("even", runs.DATA), ("uneven", two_ranks.UNEVEN)):
        alone = runs.sft(tiny.model(), common | two_ranks.SETTINGS, data).model
        assert_close(first[name], alone.state_dict(), atol=1e-5, rtol=0)

    start = tiny.model().state_dict()
    mtp = [name for name in start if name.startswith(("model.layers.3.", "model.layers.4."))]
    for trained in (first["trl sft"], first["trl dpo"], first["trl reward"]):
        assert trained is first["trl reward"] or all(trained[name].equal(start[name]) for name in mtp)
        assert not trained["model.norm.weight"].equal(start["model.norm.weight"])
