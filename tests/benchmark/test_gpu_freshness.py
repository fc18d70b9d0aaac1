import pytest

import rvbench


@pytest.mark.filterwarnings("ignore:.*earlier search on a GPU")
@pytest.mark.parametrize(("device", "is_reused"), [("cpu x86_64 AVX2", True), ("cuda x86_64 Some GPU", False)])
def test_results_from_before_the_search_on_tensor_cores_are_reused_only_from_a_cpu(device, is_reused, monkeypatch):
    def is_cached():
        (record,) = rvbench.run("standard", "fgsm", n=4, results="store")
        return record["cached"]

    for module in ("prepared", "shards"):
        monkeypatch.setattr(f"rvbench.evaluation.{module}.hardware", lambda _: device)
    with monkeypatch.context() as earlier:
        for module in ("prepared", "engine.measurement"):
            earlier.setattr(f"rvbench.evaluation.{module}.made_with", dict)
        assert not is_cached()
    assert [is_cached(), is_cached()] == [is_reused, True]
