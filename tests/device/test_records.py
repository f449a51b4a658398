import numpy as np

import kernwright
from kernwright import ops
from tests.records import run, run_json


def test_a_tuned_record_is_explained_survives_pruning_and_moves_to_another_home(device, home, tmp_path):
    x = np.arange(4 * 8 * 8, dtype=np.float32).reshape(1, 4, 8, 8)
    problem, expected = kernwright.describe(ops.reorg, x, stride=2), ops.reorg(x, stride=2)
    result = kernwright.tune(problem, trials=2)
    [shown] = run_json("db", "show", "reorg")
    assert (shown["config"], shown["state"]) == (result.config, "current")
    assert shown["bandwidth_share"] == 2 * x.nbytes / result.seconds / shown["ceilings"]["bandwidth"]

    assert run_json("db", "prune", "--unused")["records"] == []
    binaries = set((home / "cache").glob("*.bin"))
    kernwright.prepare(problem, strict=True)
    assert set((home / "cache").glob("*.bin")) == binaries

    run("db", "export", tmp_path / "records.json.gz")
    (home / "tuning.db").unlink()
    run("db", "import", tmp_path / "records.json.gz")
    np.testing.assert_array_equal(kernwright.prepare(problem, strict=True)(x), expected)
    assert kernwright.tune(problem, trials=2) == result
