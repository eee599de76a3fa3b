"""The `tables` suite, at a small scale."""

import pytest
import torch

from fusestep.bench import tables
from fusestep.bench.results import OURS
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup

SESSION = Session(torch.device("cpu"), scale=0.002, repeats=1)


@pytest.mark.slow
def test_our_contenders_pass_their_checks_and_are_timed():
    for trial in tables.suite(Setup(SESSION, {})):
        rows = trial.run(SESSION)
        assert all(x["status"] == "ok" and x["seconds"] > 0 for x in rows if x["contender"] == OURS)
        targets = [goal.judge(rows) for goal in trial.goals]
        assert all(x["value"] for x in targets if tables.FBGEMM not in x["name"])


def test_a_contender_with_another_result_is_not_timed(monkeypatch):
    def idle(sizes, device):
        return tables.Trainer([torch.zeros(x, sizes.width) for x in sizes.rows], lambda: None)

    monkeypatch.setitem(tables._TRAINERS, tables.PLAIN, idle)
    rows = {x["label"]: x for x in next(tables.suite(Setup(SESSION, {}))).run(SESSION)}
    assert rows[tables.PLAIN]["status"] == "wrong"
    assert "seconds" not in rows[tables.PLAIN]
    assert rows[OURS]["seconds"] > 0
