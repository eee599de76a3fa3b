"""The `tables` suite, at a small scale."""

import pytest
import torch

from fusestep.bench import tables
from fusestep.bench.results import OURS
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup

SESSION = Session(torch.device("cpu"), scale=0.002, repeats=1)


def test_a_contender_with_another_result_is_not_timed(monkeypatch):
    def idle(sizes, device):
        return tables.Trainer([torch.zeros(x, sizes.width) for x in sizes.rows], lambda: None)

    monkeypatch.setitem(tables._TRAINERS, tables.PLAIN, idle)
    rows = {x["label"]: x for x in next(tables.suite(Setup(SESSION, {}))).run(SESSION)}
    assert rows[tables.PLAIN]["status"] == "wrong"
    assert "seconds" not in rows[tables.PLAIN]
    assert rows[OURS]["seconds"] > 0


@pytest.mark.slow
def test_decay_and_files_are_checked_and_timed():
    for trial in list(tables.suite(Setup(SESSION, {})))[-2:]:
        rows = trial.run(SESSION)
        assert [x["status"] for x in rows] == ["ok"] * len(rows)
        assert all(goal.judge(rows)["value"] > 0 for goal in trial.goals)
