"""Signal handlers wait for the end of a block, and are then as they were."""

import ctypes
import faulthandler
import signal
import sys

import pytest
from oracle import follow, parameter

import fusestep
from fusestep.host.signals import signals_deferred

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's signals")
NUMBERS = [signal.SIGINT, signal.SIGTERM]
NUMBERS += [getattr(signal, x) for x in ("SIGBREAK", "SIGUSR1") if hasattr(signal, x)]
NUMBERS += [signal.SIGRTMIN + 1] if hasattr(signal, "SIGRTMIN") else []  # which has no name


@pytest.fixture
def handled():
    """The signals whose handlers have run."""
    seen = []
    usual = {x: signal.signal(x, lambda number, _: seen.append(number)) for x in NUMBERS}
    yield seen
    for number, handler in usual.items():
        signal.signal(number, handler)


def test_handlers_wait_for_the_outermost_block(handled):
    before = list(map(signal.getsignal, NUMBERS))
    with signals_deferred():
        with signals_deferred():
            for number in NUMBERS:
                signal.raise_signal(number)
        assert handled == []
    assert handled == NUMBERS
    assert list(map(signal.getsignal, NUMBERS)) == before


def test_a_handler_that_raises_loses_no_other_signal(handled):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), signals_deferred():
        list(map(signal.raise_signal, [signal.SIGINT, signal.SIGTERM]))
    assert handled == [signal.SIGTERM]


def test_a_handler_that_is_set_in_the_block_stays_and_can_call_the_former(handled):
    with signals_deferred():
        former = signal.signal(signal.SIGTERM, lambda *x: (handled.append("new"), former(*x)))
    signal.raise_signal(signal.SIGTERM)
    assert handled == ["new", signal.SIGTERM]


@posix
def test_faulthandler_stays_in_front_of_a_python_handler(handled, tmp_path):
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            with fusestep.backend("eager"):
                follow(fusestep.AdamW([parameter(3)]), steps=1)
            with signals_deferred():
                signal.raise_signal(signal.SIGUSR1)
                assert handled == []
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "stacks").read_text().count("most recent call first") == 2
    assert handled == [signal.SIGUSR1] * 2


def test_a_handler_in_c_stays(handled):
    install = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    in_c = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: handled.append("in C"))
    install(("PyOS_setsig", ctypes.pythonapi))(signal.SIGTERM, in_c)
    with signals_deferred():
        pass
    signal.raise_signal(signal.SIGTERM)
    assert handled == ["in C"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's struct sigaction")
def test_system_calls_still_restart(handled):
    def flags():
        action = (ctypes.c_int32 * 64)()
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, action)
        return action[34]

    interrupting = flags()
    signal.siginterrupt(signal.SIGUSR1, False)
    restarting = flags()
    with signals_deferred():
        pass
    assert flags() == restarting != interrupting
