"""Schedules: stateless, picklable functions from a step count to a value.

All but `warmup_stable_decay` are DJL's trackers. DJL turns a `min` or `max` into a rounded number
of steps and can pass it; here a schedule stops at the bound.

A pickle names `_BoundSchedule`, a formula and its arguments, so those keep their names.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from fusestep.language.fields import declare
from fusestep.language.quoting import quoted
from fusestep.schedules.values import checked_number

__all__ = [
    "Schedule",
    "cosine",
    "cyclical",
    "factor",
    "fixed",
    "linear",
    "multi_factor",
    "polynomial",
    "warm_up",
    "warmup_stable_decay",
]

Schedule: TypeAlias = Callable[[int], float]
_CycleMode: TypeAlias = Literal["triangular", "triangular2", "exp_range"]
_WarmUpMode: TypeAlias = Literal["linear", "constant"]
_DecayMode: TypeAlias = Literal["linear", "cosine", "1-sqrt"]


def fixed(value: float) -> Schedule:
    """`value` at every step."""
    check = _Arguments("fixed")
    return check.bind(_fixed, value=check.number("value", value))


def _fixed(step: int, value: float) -> float:
    return value


def factor(
    base: float, factor: float, *, min: float | None = None, max_updates: int | None = None
) -> Schedule:
    """`base · factor^step`, never below `min`.

    The value stops changing at `max_updates`, or else at the step that comes nearest to `min`.
    """
    check = _Arguments("factor")
    base = check.number("base", base)
    factor = check.number("factor", factor, "above 0 and at most 1", gt=0, le=1)
    last_step = math.inf
    if min is not None:
        min = check.number("min", min, f"from 0 to base ({base})", ge=0, le=base)
        if min > 0 and factor < 1:
            last_step = _round_half_up(math.log(min / base) / math.log(factor))
    if max_updates is not None:
        last_step = check.count("max_updates", max_updates, least=0)
    low = -math.inf if min is None else min
    return check.bind(_factor, base=base, factor=factor, low=low, last_step=last_step)


def _factor(step: int, base: float, factor: float, low: float, last_step: float) -> float:
    return max(low, base * math.pow(factor, min(step, last_step)))


def multi_factor(base: float, steps: Iterable[int], factor: float = 1.0) -> Schedule:
    """`base`, multiplied by `factor` just after each of the increasing `steps`."""
    check = _Arguments("multi_factor")
    base = check.number("base", base)
    factor = check.number("factor", factor, "from 0 to 1", ge=0, le=1)
    is_list = isinstance(steps, Iterable) and not isinstance(steps, str | bytes)
    check.require("steps", steps, is_list, "a list of whole numbers", TypeError)
    milestones = tuple(check.count(f"steps[{i}]", step, least=1) for i, step in enumerate(steps))
    increasing = all(a < b for a, b in pairwise(milestones))
    check.require("steps", list(milestones), increasing, "in increasing order")
    return check.bind(_multi_factor, base=base, steps=milestones, factor=factor)


def _multi_factor(step: int, base: float, steps: tuple[int, ...], factor: float) -> float:
    return base * factor ** bisect_left(steps, step)


def cosine(base: float, max_updates: int, *, final: float | None = None) -> Schedule:
    """Half a cosine from `base` to `final`, which holds from `max_updates` on.

    An omitted `final` is DJL's 0.01 if that is below `base`, or else 0.
    """
    check = _Arguments("cosine")
    base = check.number("base", base)
    if final is None:
        final = 0.01 if base > 0.01 else 0.0
    final = check.number("final", final)
    max_updates = check.count("max_updates", max_updates, least=1)
    return check.bind(_cosine, base=base, final=final, max_updates=max_updates)


def _cosine(step: int, base: float, final: float, max_updates: int) -> float:
    progress = min(step / max_updates, 1)
    return _between(final, base, (1 + math.cos(math.pi * progress)) / 2)


def linear(
    base: float,
    slope: float,
    *,
    min: float | None = None,
    max: float | None = None,
    max_updates: int | None = None,
) -> Schedule:
    """`base + slope · step`, never outside `min` and `max`.

    The value stops changing at `max_updates`, or else at the step that comes nearest to the bound.
    """
    check = _Arguments("linear")
    base = check.number("base", base)
    slope = check.number("slope", slope)
    check.require("slope", slope, slope != 0, "non-zero (`fixed` gives a constant)")
    low, high = -math.inf, math.inf
    if min not in (None, low):
        low = check.number("min", min, f"at most base ({base})", le=base)
    if max not in (None, high):
        high = check.number("max", max, f"at least base ({base})", ge=base)
    last_step: float
    if max_updates is not None:
        last_step = check.count("max_updates", max_updates, least=0)
    elif slope > 0:
        last_step = _round_half_up((high - base) / slope)
    else:
        last_step = -_round_half_up((base - low) / slope)
    return check.bind(_linear, base=base, slope=slope, low=low, high=high, last_step=last_step)


def _linear(
    step: int, base: float, slope: float, low: float, high: float, last_step: float
) -> float:
    return min(max(base + slope * min(step, last_step), low), high)


def polynomial(base: float, end: float, decay_steps: int, *, power: float = 1.0) -> Schedule:
    """`end + (base − end) · (1 − step / decay_steps)^power`, and `end` from `decay_steps` on."""
    check = _Arguments("polynomial")
    base = check.number("base", base)
    end = check.number("end", end)
    decay_steps = check.count("decay_steps", decay_steps, least=1)
    power = check.number("power", power, "above 0", gt=0)
    return check.bind(_polynomial, base=base, end=end, decay_steps=decay_steps, power=power)


def _polynomial(step: int, base: float, end: float, decay_steps: int, power: float) -> float:
    return _between(end, base, math.pow(max(1 - step / decay_steps, 0), power))


def cyclical(
    base: float = 0.001,
    max: float = 0.006,
    *,
    up: int = 2000,
    down: int | None = None,
    mode: _CycleMode | Schedule = "triangular",
    gamma: float = 1.0,
) -> Schedule:
    """Triangles that rise from `base` to `max` in `up` steps and fall in `down` (default: `up`).

    `mode` scales their height: "triangular" keeps it, "triangular2" halves it every cycle,
    "exp_range" multiplies it by `gamma^step`, and a function by what it returns for the step.
    """
    check = _Arguments("cyclical")
    base = check.number("base", base)
    max = check.number("max", max, f"at least base ({base})", ge=base)
    up = check.count("up", up, least=0 if down else 1)
    down = up if down is None else check.count("down", down, least=0)
    if not callable(mode):
        check.choice("mode", mode, _CycleMode)
    gamma = check.number("gamma", gamma, "from 0 to 1", ge=0, le=1)
    check.require("gamma", gamma, gamma == 1 or mode == "exp_range", "1 unless mode='exp_range'")
    return check.bind(_cyclical, base=base, peak=max, up=up, down=down, mode=mode, gamma=gamma)


def _cyclical(
    step: int, base: float, peak: float, up: int, down: int, mode: str | Schedule, gamma: float
) -> float:
    cycle, position = divmod(step, up + down)
    triangle = position / up if position < up else (up + down - position) / down
    if callable(mode):
        height = mode(step)
    elif mode == "triangular2":
        height = 0.5**cycle
    else:
        height = gamma**step
    return _between(base, peak, triangle * height)


def warm_up(
    main: Schedule,
    steps: int = 0,
    *,
    begin: float = 0.0,
    mode: _WarmUpMode = "linear",
) -> Schedule:
    """`steps` steps of warm-up, then `main` from its own step 0.

    A "linear" warm-up moves from `begin` towards `main(0)`; a "constant" one stays at `begin`.
    """
    check = _Arguments("warm_up")
    check.require("main", main, callable(main), "a function of the step, like fixed(1)", TypeError)
    steps = check.count("steps", steps, least=0)
    begin = check.number("begin", begin)
    check.choice("mode", mode, _WarmUpMode)
    return check.bind(_warm_up, main=main, steps=steps, begin=begin, mode=mode)


def _warm_up(step: int, main: Schedule, steps: int, begin: float, mode: str) -> float:
    if step >= steps:
        return main(step - steps)
    return begin if mode == "constant" else _between(begin, main(0), step / steps)


def warmup_stable_decay(
    base: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    *,
    begin: float = 0.0,
    final: float = 0.0,
    mode: _DecayMode = "linear",
) -> Schedule:
    """A linear warm-up from `begin`, then `base`, then a decay to `final`, which holds.

    With `x` going from 0 to 1 over the decay, `mode` is its shape: "linear" is `1 − x`, "cosine"
    is `(1 + cos(π·x)) / 2`, and "1-sqrt" is `1 − √x`. Any phase may have 0 steps.
    """
    check = _Arguments("warmup_stable_decay")
    check.choice("mode", mode, _DecayMode)
    return check.bind(
        _warmup_stable_decay,
        base=check.number("base", base),
        warmup_steps=check.count("warmup_steps", warmup_steps, least=0),
        stable_steps=check.count("stable_steps", stable_steps, least=0),
        decay_steps=check.count("decay_steps", decay_steps, least=0),
        begin=check.number("begin", begin),
        final=check.number("final", final),
        mode=mode,
    )


def _warmup_stable_decay(
    step: int,
    base: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    begin: float,
    final: float,
    mode: str,
) -> float:
    if step < warmup_steps:
        return _between(begin, base, step / warmup_steps)
    decayed = step - warmup_steps - stable_steps
    if decayed < 0:
        return base
    if decayed >= decay_steps:
        return final
    if mode == "cosine":
        return _cosine(decayed, base, final, decay_steps)
    progress = decayed / decay_steps
    return _between(base, final, math.sqrt(progress) if mode == "1-sqrt" else progress)


def _between(start: float, end: float, fraction: float) -> float:
    # `start + (end - start)` can round past `end`.
    return end if fraction == 1 else start + (end - start) * fraction


def _round_half_up(steps: float) -> float:
    """Round as Java does; Python's `round` sends halves to the even side."""
    return math.floor(steps + 0.5) if math.isfinite(steps) else steps


@dataclass(frozen=True, repr=False, eq=False)
class _BoundSchedule:
    """A formula with its arguments. Unlike a closure, it can be pickled."""

    name: str
    formula: Callable[..., float]
    arguments: dict[str, Any]

    def __call__(self, step: int) -> float:
        step = _Arguments(self.name).count("step", step, least=0)
        return float(self.formula(step, **self.arguments))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"<{self.name} schedule: {arguments}>"


@dataclass(frozen=True)
class _Arguments:
    """Puts the arguments of one schedule through the fields' validator, and names it in errors."""

    schedule: str

    def demand(self, name: str, allowed: str) -> str:
        return f"schedules.{self.schedule}: {name} must be {allowed}"

    def number(
        self, name: str, value: object, allowed: str = "a finite number", **limits: float
    ) -> float:
        return float(checked_number(value, float, self.demand(name, allowed), **limits))

    def count(self, name: str, value: object, *, least: int) -> int:
        demand = self.demand(name, f"a whole number, at least {least}")
        return int(checked_number(value, int, demand, ge=least))

    def choice(self, name: str, value: str, choices: object) -> None:
        declare(name, choices, "").clean(f"schedules.{self.schedule}", value)

    def require(
        self,
        name: str,
        value: object,
        holds: bool,
        allowed: str,
        error: type[Exception] = ValueError,
    ) -> None:
        """For what no field can state."""
        if not holds:
            raise error(f"{self.demand(name, allowed)}, got {quoted(value)}")

    def bind(self, formula: Callable[..., float], **arguments: object) -> Schedule:
        return _BoundSchedule(self.schedule, formula, arguments)
