"""The recommender example, and the files that it reads."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from test_examples import EXAMPLES, _beside_the_examples, run  # noqa: F401

ROWS = [f"{10**20 + i % 7},{'a|b' if i % 2 else ''},{i % 7 % 2}" for i in range(200)]


def losses(output):
    return [float(x) for x in re.search(r"log loss: (\S+) to (\S+)", output).groups()]


@pytest.mark.parametrize(("rule", "separator"), [("RowwiseAdagrad", ","), ("proximalyogi", ";")])
def test_it_learns_from_a_spreadsheets_file(rule, separator):
    text = "\r\n".join(["User, Tags ,Clicked", *ROWS, ",,", ""]).replace(",", separator)
    Path("clicks.csv").write_bytes(text.encode("utf-8-sig"))
    output = run("recommender", "--csv=clicks.csv", "--label=clicked", "--steps=30", "--rule", rule)
    assert "200 samples of clicks.csv. Rows: user 7, tags 2" in output
    assert losses(output)[1] < 0.2


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([], "line 1 must name the column 'label'"),
        (["user,user,label", *ROWS], "each once"),
        (["user,tags,label", *ROWS[:3]], "at least 10 samples"),
        (["user,tags,label", "1,a,0", "1,a"], "line 3 has 2 cells"),
        (["user,tags,label", "1,a,4.5"], "line 2: the label must be 0 or 1, got '4.5'"),
        (["user,tags,label", "1,caf\xe9,0"], "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused(lines, complaint):
    Path("clicks.csv").write_bytes("\n".join(lines).encode("latin-1"))
    assert complaint in run("recommender", "--csv=clicks.csv", exit_code=2)


@pytest.mark.slow
def test_it_learns_synthetic_data_on_sharded_tables():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [EXAMPLES / "recommender.py", "--steps=100", "--state-dir=."]
    with subprocess.Popen([*torchrun, *loopback, *script], stdout=subprocess.PIPE) as launcher:
        try:
            output = launcher.communicate(timeout=180)[0].decode()
        finally:
            launcher.terminate()  # and not kill, which would leave its workers behind
    assert launcher.returncode == 0
    assert "synthetic data" in output
    assert "split over 2 ranks" in output
    before, after = losses(output)
    assert after < before - 0.05
