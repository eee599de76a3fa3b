"""`p = p - ...` is valid PyTorch that trains nothing, so a rule that relies on it is refused."""

import pytest
from oracle import follow, parameter

import fusestep


class LosesTheStep(fusestep.Optimizer):
    def update(self, weight, g):
        weight = weight - 0.1 * g


class LosesTheMomentum(fusestep.Optimizer):
    def update(self, p, g, m):
        m = 0.9 * m + g
        p -= 0.1 * m


class RebindsHarmlessly(fusestep.Optimizer):
    frozen: bool = True

    def update(self, p, g, m, unused, offset):
        g = g * 2
        m = m.mul_(0.9).add_(g)
        unused = g
        if not self.frozen:
            offset += 1
        p -= 0.1 * (m + unused + offset)


@pytest.mark.parametrize(("rule", "name"), [(LosesTheStep, "weight"), (LosesTheMomentum, "m")])
def test_an_assignment_in_place_of_an_update_is_refused(rule, name):
    with pytest.raises(fusestep.RuleError, match=rf"`{name} = ...` on line \d+.*{name}.copy_"):
        follow(rule([parameter(3)]))


def test_other_assignments_are_fine():
    follow(RebindsHarmlessly([parameter(3)]))
