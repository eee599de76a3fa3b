"""What the suites are sized by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from fusestep.bench import goals, models
from fusestep.bench.session import Session
from fusestep.check.foreign_classes import Class
from fusestep.optim.optimizer import Optimizer

T = TypeVar("T")


@dataclass
class Setup:
    """The models and bounds that depend on the device and the scale."""

    session: Session
    rules: Mapping[str, type[Optimizer]]
    foreign: Mapping[str, Class] = field(default_factory=dict)  # other libraries', if any is named

    def by_device(self, cpu: T, gpu: T) -> T:
        return gpu if self.session.on_gpu else cpu

    def scaled(self, count: int) -> int:
        return models.scaled(count, self.session.scale)

    def gpt(self, name: str) -> models.Model:
        return models.gpt(name, self.session.scale)

    @property
    def large(self) -> models.Model:
        return self.gpt(self.by_device("distilgpt2", "gpt2"))

    @property
    def largest(self) -> models.Model:
        return self.gpt(self.by_device("distilgpt2", "gpt2-xl"))

    @property
    def many(self) -> models.Model:
        return models.alike(self.scaled(2000), 256, "many")

    def table(self, rows: int, skewed: bool) -> models.Model:
        return models.table(self.scaled(rows), self.scaled(self.by_device(65536, 262144)), skewed)

    @property
    def at_the_roof(self) -> goals.Goal:
        return goals.figure(
            "share of the roof", "share_of_roof", at_least=self.by_device(0.9, 0.95)
        )
