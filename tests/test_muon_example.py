"""The example's comparison of MuonAdamW with AdamW, and the benchmark's suite."""

import pytest
import torch
from test_examples import _beside_the_examples, numbers_in, run, small_gpt  # noqa: F401

from fusestep.bench import muon
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup


@pytest.mark.usefixtures("small_gpt")
def test_the_example_tunes_both_and_gives_adamw_equal_time(monkeypatch):
    monkeypatch.setattr("tuning.RATES", (1e-3, 1e-2))
    rows = numbers_in(run("train_gpt", "--optimizer", "MuonAdamW", "--tune", "--steps", 5))
    assert list(rows) == ["MuonAdamW", "AdamW, equal steps", "AdamW, equal time"]
    assert [row[0] for row in rows.values()][:2] == [5, 5]
    assert all(best == min(losses) < 5.3 for _, _, *losses, best in rows.values())


def test_every_contender_of_the_suite_passes_its_check():
    session = Session(torch.device("cpu"), scale=1e-3, repeats=1)
    for trial in muon.suite(Setup(session, {})):
        rows = trial.run(session)
        assert [row.get("note") for row in rows] == [None] * len(rows)
        assert all(goal.judge(rows)["value"] > 0 for goal in trial.goals)
