"""The kinds of measurement: a race, a cold start, and a long run that watches memory."""

import os
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusestep.bench import memory, models, roof, sharding, timing
from fusestep.bench.entrant import Candidate, Entrant, failure_noted_in
from fusestep.bench.goals import Goal
from fusestep.bench.results import ROOF, Row
from fusestep.bench.session import Session
from fusestep.optim.optimizer import Optimizer

_LARGE_COPY = 1 << 32  # bytes


@dataclass
class Trial(ABC):
    title: str
    entries: Mapping[str, Candidate]  # by label
    goals: Sequence[Goal] = ()

    def run(self, session: Session) -> list[Row]:
        rows = self._rows()
        whole = Row(label=self.title, contender="", status="ok")
        with failure_noted_in(whole), ExitStack() as stack:
            stack.callback(session.drop_tables)
            places: dict[str, sharding.Placer] = dict.fromkeys(self.entries, sharding.unsharded)
            if sharded := [label for label, x in self.entries.items() if x.work.sharded]:
                shard = stack.enter_context(sharding.one_rank(session.device))
                places.update(dict.fromkeys(sharded, shard))
            self._measure(rows, places, session)
        for row in rows.values():
            if row["status"] == "ok" and whole["status"] != "ok":
                row["status"], row["note"] = "failed", whole["note"]
        return list(rows.values())

    def _rows(self) -> dict[str, Row]:
        return {label: entry.row(label) for label, entry in self.entries.items()}

    @abstractmethod
    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        """Fills in the rows."""

    def _entrants(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> dict[str, Entrant]:
        """Those that pass the check."""
        admitted = {
            label: habits
            for label, entry in self.entries.items()
            if (habits := entry.admit(rows[label], session.device, places[label]))
        }
        if any(self.entries[label].contender.compiles for label in admitted):
            torch.compiler.reset()  # after too many shapes it would stop compiling, silently
        entrants, fresh = {}, set()
        for label, habits in admitted.items():
            with failure_noted_in(rows[label]):
                tensors = session.tensors(self.entries[label].work)
                if tensors not in fresh:
                    tensors.reset_weights()
                    fresh.add(tensors)
                entrants[label] = Entrant(self.entries[label], tensors, habits, places[label])
        return entrants


@dataclass
class Race(Trial):
    """Steady steps. The first entry is ours, and the roof is that of its work."""

    with_roof: bool = True
    # Lets the first entry go on from another race's state, which saves allocating it.
    states: list[dict[str, Any]] | None = None
    keeps_states: bool = False

    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        first, entrants = next(iter(self.entries)), self._entrants(rows, places, session)
        if self.states is not None and first in entrants:
            entrants[first].adopt(self.states)
        timed = {}
        for label, entrant in entrants.items():
            with failure_noted_in(rows[label]):
                _first_steps(entrant, rows[label], session.device)
                timed[label] = entrant.timed

        limit = None
        if self.with_roof and first in timed:
            rows[ROOF] = Row(label=ROOF, contender=ROOF, status="ok")
            with failure_noted_in(rows[ROOF]):  # its copy may not fit beside the contenders
                limit, moved = _roof_of(entrants[first].optimizer, session)
                # With the same pause between steps, in which the caches lose their tensors.
                timed = {ROOF: timing.Timed(limit.run, timed[first].afterwards), **timed}
        for label, times in timing.take_turns(timed, session.repeats, session.device).items():
            low, median, high = (
                x * (limit.factor if limit and label == ROOF else 1) for x in times
            )
            rows[label].update({"seconds": median, "quartiles": [low, high]})
            if limit and (label == ROOF or self._does_same_work(label, first)):
                share = rows[ROOF]["seconds"] / median
                rows[label].update(
                    {"bytes_moved": moved, "gb_per_s": moved / median / 1e9, "share_of_roof": share}
                )
        self._void_unless_finite([rows[label] for label in entrants], session)
        if self.states is not None and not self.keeps_states:
            self.states.clear()

    def _does_same_work(self, label: str, other: str) -> bool:
        return self.entries[label].work == self.entries[other].work

    def _void_unless_finite(self, rows: list[Row], session: Session) -> None:
        used = {row["label"]: session.tensors(self.entries[row["label"]].work) for row in rows}
        spoiled = [tensors for tensors in set(used.values()) if not tensors.are_finite()]
        for row in rows:
            if used[row["label"]] in spoiled:
                row["status"], row["note"] = "failed", "the shared weights did not stay finite"


def _first_steps(entrant: Entrant, row: Row, device: torch.device) -> None:
    """Two steps, which also warm it up."""
    first_step = timing.seconds(entrant.timed, device)
    extra = memory.peak_extra_bytes(entrant.timed.step, device)
    entrant.ready_next_step()
    params = entrant.params
    held = memory.held_bytes([params, [x.grad for x in params], entrant.optimizer.state])
    row["first_step_seconds"], row["extra_bytes"] = first_step, extra
    row["bytes_per_parameter"] = held / row["elements"]


def _roof_of(optimizer: torch.optim.Optimizer, session: Session) -> tuple[roof.Roof, float]:
    assert isinstance(optimizer, Optimizer)
    moved = roof.bytes_moved(optimizer)
    if session.on_gpu:
        size = models.scaled(_LARGE_COPY, min(session.scale, 1))
        return roof.copy(size, moved, session.device), moved
    return roof.loop(optimizer), moved


class OneByOne(Trial):
    """Measures each entry that passes the check by itself, with no turns."""

    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        for label, entry in self.entries.items():
            if entry.admit(rows[label], session.device):
                with failure_noted_in(rows[label]):
                    self._measure_one(entry, rows[label], session)

    @abstractmethod
    def _measure_one(self, entry: Candidate, row: Row, session: Session) -> None:
        """Fills in the row."""


@dataclass
class ColdStart(OneByOne):
    """The first step on `small`, each in a new process with empty compiler caches."""

    rule_name: str = "AdamW"  # as the command line takes it

    def _measure_one(self, entry: Candidate, row: Row, session: Session) -> None:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
            answer = Path(folder, "seconds")
            arguments = [
                entry.contender.name,
                self.rule_name,
                session.device,
                session.scale,
                answer,
            ]
            command = [sys.executable, "-m", f"{__package__}.cold", *map(str, arguments)]
            done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
            if done.returncode:
                last_line = done.stderr.strip().rpartition("\n")[2]
                raise ChildProcessError(last_line or f"exit status {done.returncode}")
            row["first_step_seconds"] = float(answer.read_text())


@dataclass
class LongRun(Trial):
    """How much memory grows over many steps, after a few to settle."""

    steps: int = 1000

    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        for label, entrant in self._entrants(rows, places, session).items():
            with failure_noted_in(rows[label]):
                before = self._footprint_after(10, entrant, session.device)
                after = self._footprint_after(self.steps, entrant, session.device)
                rows[label]["steps"] = self.steps
                rows[label]["grown_bytes"] = after.bytes - before.bytes
                rows[label]["grown_objects"] = after.objects - before.objects

    @staticmethod
    def _footprint_after(steps: int, entrant: Entrant, device: torch.device) -> memory.Footprint:
        for _ in range(steps):
            timing.seconds(entrant.timed, device)
        return memory.footprint(device)
