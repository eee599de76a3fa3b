"""Schedules: stateless, picklable functions from a step count to a value.

These are DJL's trackers. DJL turns a `min` or `max` into a rounded number of steps and can pass
it; here a schedule stops at the bound.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, TypeAlias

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
]

Schedule: TypeAlias = Callable[[int], float]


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
    factor = check.number("factor", factor)
    check.require("factor", factor, 0 < factor <= 1, "above 0 and at most 1")
    last_step = math.inf
    if min is not None:
        min = check.number("min", min)
        check.require("min", min, 0 <= min <= base, f"from 0 to base ({base})")
        if min > 0 and factor < 1:
            last_step = _round_half_up(math.log(min / base) / math.log(factor))
    if max_updates is not None:
        last_step = check.count("max_updates", max_updates, least=0)
    low = -math.inf if min is None else min
    return check.bind(_factor, base=base, factor=factor, low=low, last_step=last_step)


def _factor(step: int, base: float, factor: float, low: float, last_step: float) -> float:
    return max(low, base * math.pow(factor, min(step, last_step)))


def multi_factor(base: float, steps: Iterable[int], factor: float = 1.0) -> Schedule:
    """`base`, multiplied by `factor` just after each of two or more increasing `steps`."""
    check = _Arguments("multi_factor")
    base = check.number("base", base)
    factor = check.number("factor", factor)
    check.require("factor", factor, 0 <= factor <= 1, "from 0 to 1")
    if isinstance(steps, str | bytes) or not isinstance(steps, Iterable):
        raise TypeError(check.complaint("steps", steps, "a list of whole numbers"))
    milestones = tuple(check.count(f"steps[{i}]", step, least=1) for i, step in enumerate(steps))
    increasing = len(milestones) >= 2 and all(a < b for a, b in pairwise(milestones))
    check.require("steps", list(milestones), increasing, "two or more steps in increasing order")
    return check.bind(_multi_factor, base=base, steps=milestones, factor=factor)


def _multi_factor(step: int, base: float, steps: tuple[int, ...], factor: float) -> float:
    return base * factor ** bisect_left(steps, step)


def cosine(base: float, max_updates: int, *, final: float = 0.01) -> Schedule:
    """Half a cosine from `base` down to `final`, which holds from `max_updates` on.

    The default `final` is DJL's, and is larger than many learning rates.
    """
    check = _Arguments("cosine")
    base = check.number("base", base)
    final = check.number("final", final)
    max_updates = check.count("max_updates", max_updates, least=1)
    check.require("final (0.01 by default)", final, final < base, f"below base ({base})")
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
    low = -math.inf if min is None else check.number("min", min)
    high = math.inf if max is None else check.number("max", max)
    check.require("slope", slope, slope != 0, "non-zero (`fixed` gives a constant)")
    check.require("min", low, low <= base, f"at most base ({base})")
    check.require("max", high, high >= base, f"at least base ({base})")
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
    power = check.number("power", power)
    check.require("power", power, power > 0, "above 0")
    return check.bind(_polynomial, base=base, end=end, decay_steps=decay_steps, power=power)


def _polynomial(step: int, base: float, end: float, decay_steps: int, power: float) -> float:
    return _between(end, base, math.pow(max(1 - step / decay_steps, 0), power))


def cyclical(
    base: float = 0.001,
    max: float = 0.006,
    *,
    up: int = 2000,
    down: int | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] | Schedule = "triangular",
    gamma: float = 1.0,
) -> Schedule:
    """Triangles that rise from `base` to `max` in `up` steps and fall in `down` (default: `up`).

    `mode` scales their height: "triangular" keeps it, "triangular2" halves it every cycle,
    "exp_range" multiplies it by `gamma^step`, and a function by what it returns for the step.
    """
    check = _Arguments("cyclical")
    base = check.number("base", base)
    max = check.number("max", max)
    check.require("max", max, max >= base, f"at least base ({base})")
    up = check.count("up", up, least=1)
    down = up if down is None else check.count("down", down, least=1)
    known = callable(mode) or mode in ("triangular", "triangular2", "exp_range")
    check.require("mode", mode, known, "'triangular', 'triangular2', 'exp_range' or a function")
    gamma = check.number("gamma", gamma)
    check.require("gamma", gamma, 0 <= gamma <= 1, "from 0 to 1")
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
    mode: Literal["linear", "constant"] = "linear",
) -> Schedule:
    """`steps` steps of warm-up, then `main` from its own step 0.

    A "linear" warm-up moves from `begin` towards `main(0)`; a "constant" one stays at `begin`.
    """
    check = _Arguments("warm_up")
    if not callable(main):
        raise TypeError(check.complaint("main", main, "a function of the step, like fixed(0.1)"))
    steps = check.count("steps", steps, least=0)
    begin = check.number("begin", begin)
    check.require("mode", mode, mode in ("linear", "constant"), "'linear' or 'constant'")
    return check.bind(_warm_up, main=main, steps=steps, begin=begin, mode=mode)


def _warm_up(step: int, main: Schedule, steps: int, begin: float, mode: str) -> float:
    if step >= steps:
        return main(step - steps)
    return begin if mode == "constant" else _between(begin, main(0), step / steps)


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
    """Checks the arguments of one schedule, and names it in every error."""

    schedule: str

    def complaint(self, name: str, value: object, allowed: str) -> str:
        return f"schedules.{self.schedule}: {name} must be {allowed}, got {value!r}"

    def require(self, name: str, value: object, holds: bool, allowed: str) -> None:
        if not holds:
            raise ValueError(self.complaint(name, value, allowed))

    def number(self, name: str, value: object, allowed: str = "a finite number") -> float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(self.complaint(name, value, allowed))
        self.require(name, value, math.isfinite(value), allowed)
        return float(value)

    def count(self, name: str, value: object, *, least: int) -> int:
        """Whole floats pass, since people write a long run as `1e5`."""
        allowed = f"a whole number, at least {least}"
        number = self.number(name, value, allowed)
        self.require(name, value, number.is_integer() and number >= least, allowed)
        return int(number)

    def bind(self, formula: Callable[..., float], **arguments: object) -> Schedule:
        return _BoundSchedule(self.schedule, formula, arguments)
