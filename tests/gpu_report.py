"""The program of `make gpu-report`: the GPU tests that matter most, then the headline benchmarks.

Each part has a process of its own, so a fault on the device or a lack of time loses only that part.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from fusestep.bench.results import OURS
from fusestep.bench.suites import HEADLINE
from fusestep.cli import tables, units

TESTS = [
    "tests/backends/test_gpu_backend.py",
    "tests/runtime/test_tensors.py",
    "tests/runtime/test_sparse.py",
    "tests/compiler/test_options.py",
    "tests/compiler/test_elementary.py",
    "tests/language/test_matrices.py",
    "tests/optim/test_in_backward.py",
    "tests/fusing/test_ways_of_writing.py",
    "tests/fusing/test_random_steps.py",
    "tests/compiler/test_int8.py",
    "tests/language/test_noise.py",
    "tests/language/test_shaped_state.py",
    "tests/language/test_branches.py",
    "tests/rules/test_projected.py",
    "tests/optim/test_statistics.py",
    "tests/optim/test_catch_up.py",
    "tests/tables/test_embedding_bags.py",
]
SHARE_OF_TESTS = 0.6  # of the time
NO_TESTS = 5  # pytest's status for an empty shard
HEADING = "| what | result | beside |\n|---|---|---|"


class Report:
    def __init__(self, folder):
        self.folder, self.rows, self.is_sound, self.machine = folder, [], True, ""
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, name, arguments, deadline, **variables):
        """Returns a module's exit status, or None if it was cut off, and what it printed."""
        if deadline <= time.monotonic():
            return None, ""
        output = self.folder / name
        with output.open("w") as stdout, output.with_suffix(".err").open("w") as stderr:
            command, environment = [sys.executable, "-m", *arguments], os.environ | variables
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        return wait(process, deadline), output.read_text()

    def add(self, what, result, beside="", is_sound=True, replace=False):
        self.is_sound &= is_sound
        row = "| " + " | ".join(x.replace("|", "/") for x in (what, result, beside)) + " |"
        self.rows = [x for x in self.rows if not (replace and x.startswith(f"| {what} |"))] + [row]
        print(row, flush=True)
        (self.folder / "report.md").write_text(self.text(), encoding="utf-8")

    def text(self):
        return "\n".join([self.machine, "", HEADING, *self.rows, ""])


def wait(process, deadline):
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest and bench then print what they have
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    return None


def ending(status):
    return "ran out of time" if status is None else f"exit status {status}"


def check_and_test(report, options, deadline):
    pytest = ["pytest", "-q", "-m", "gpu and not slow", "-p", "no:cacheprovider", *options.tests]
    shards, counts, troubles = options.workers, Counter(), []
    with ThreadPoolExecutor(shards + 1) as pool:
        check = pool.submit(report.run, "check.log", ["fusestep", "check"], deadline)
        logs = {}
        for i in range(shards):
            log, arguments = f"tests-{i}.log", [*pytest, f"--shard={i}/{shards}"]
            logs[pool.submit(report.run, log, arguments, deadline, OMP_NUM_THREADS="1")] = log
        for done in as_completed([check, *logs]):
            status, output = done.result()
            if done is check:
                add_check(report, status, output)
                continue
            summary = output.strip().rpartition("\n")[2]
            for count, word in re.findall(r"(\d+) (passed|failed|skipped|error)", summary):
                counts[word] += int(count)
            troubles += [] if status in (0, NO_TESTS) else [f"{logs[done]}: {ending(status)}"]
            result = ", ".join(f"{count} {word}" for word, count in counts.items())
            report.add("tests", result, "; ".join(troubles), not troubles, replace=True)
    report.is_sound &= counts["passed"] > 0


def add_check(report, status, output):
    machine, _, families = output.partition("\n\n")
    report.machine = machine.replace("\n", "; ")
    for line in families.splitlines():
        family, verdict, note = re.split(r"\s{2,}", line, maxsplit=2)
        report.add(f"check: {family}", verdict, note)
    if status != 0:
        report.add("check", ending(status), "check.err", is_sound=False)


def measure(report, suite, scale, deadline):
    rule = ["--rule", "adamw"] if suite == "first-step" else []
    arguments = ["fusestep", "bench", suite, *rule, "--scale", scale, "--json"]
    status, output = report.run(f"{suite}.json", arguments, deadline)
    try:
        results = json.loads(output)["results"]
    except ValueError:
        results = []
    for result in results:
        report.add(result["title"], times(result["rows"]), targets(result["targets"]))
    if status != 0:
        report.add(f"bench {suite}", ending(status), f"{suite}.err", is_sound=False)


def times(rows):
    def one(row):
        seconds = row.get("seconds", row.get("first_step_seconds"))
        figure = units.duration(seconds) if row["status"] == "ok" else row["status"]
        return figure if row["label"] == OURS else f"{row['label']} {figure}"

    return "; ".join(map(one, rows))


def targets(found):
    return "; ".join(tables.target_text(target).plain.strip() for target in found)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpu-report"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--workers", type=int, default=min(max((os.cpu_count() or 1) - 1, 1), 15))
    parser.add_argument("--scale", default="1")
    parser.add_argument("--tests", nargs="+", default=TESTS)
    parser.add_argument("--suites", nargs="*", default=HEADLINE)
    options = parser.parse_args(arguments)
    report, start, seconds = Report(options.out), time.monotonic(), 60 * options.minutes
    check_and_test(report, options, start + SHARE_OF_TESTS * seconds)
    for suite in options.suites:  # one by one, on a device that is otherwise idle
        measure(report, suite, options.scale, start + seconds)
    if options.scale != "1":
        report.add("scale of the models", options.scale, "the targets are meant for 1")
    print(f"\n{report.text()}\nThis table and the logs are in {options.out}.")
    return 0 if report.is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
