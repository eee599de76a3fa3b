"""State in mapped files, and checkpoints that take no memory beyond the state."""

import copy
import errno
import gc
import os
import pickle
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.runs import through_file
from oracle import EVERY_RULE, WITH_A_RATE, bits, snapshot
from torch.distributed.checkpoint import state_dict as helpers

import fusestep

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
BF16, INT8 = torch.bfloat16, torch.int8


def is_in(directory, tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            break
    return str(directory) in line


def assert_in_files(optimizer, directory):
    states = [x for entry in optimizer.state.values() for x in entry.values()]
    assert [is_in(directory, x) for x in states] == [x.nbytes >= 4096 for x in states]


@pytest.fixture
def small_is_large(monkeypatch):
    for module in ("parameters.allocation", "checkpoint.entries", "checkpoint.streaming"):
        monkeypatch.setattr(f"fusestep.{module}.LARGE", 4096)
    monkeypatch.setattr("fusestep.parameters.conversion._PIECE", 1000)


def twins(directory, rule=fusestep.Adam, dtype=torch.float32, shape=(1100, 64), **options):
    weights = torch.randn(shape).to(dtype)
    return [
        rule([weights.clone().requires_grad_()], state_dir=x, **options) for x in (directory, None)
    ]


def weights_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def step(*optimizers, sparse=False):
    grad = torch.randn_like(weights_of(optimizers[0]))
    grad = (grad * (torch.rand(len(grad), 1) < 0.1)).to_sparse(1) if sparse else grad
    for optimizer in optimizers:
        weights_of(optimizer).grad = grad
        optimizer.step()
    assert all(snapshot(x) == snapshot(optimizers[0]) for x in optimizers[1:])


@on_linux
@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.sampled(25)
def test_every_rule_has_the_bits_of_state_in_memory(name, tmp_path, small_is_large):
    both = twins(tmp_path, EVERY_RULE[name], shape=(1100, 8), **WITH_A_RATE.get(name, {}))
    for _ in range(2):
        both[0].load_state_dict(through_file(both[1].state_dict()))
        step(*both)
        assert_in_files(both[0], tmp_path)
    assert list(tmp_path.iterdir()) == []


FORMATS = [
    {"dtype": BF16, "state_dtype": INT8, "master_bits": 24},
    {"dtype": torch.complex64},
    {"dtype": torch.float16, "master_bits": 32, "state_dtype": BF16},
    {"rule": fusestep.RowwiseAdagrad, "lazy": "catch_up", "decoupled_decay": 0.1},
    {"rule": fusestep.Adagrad, "initial_accumulator_value": 0.1, "state_dtype": INT8},
    {"ema_decay": 0.9, "lazy": False},
]


@on_linux
@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.sampled(3)
def test_every_format_with_sparse_steps_and_other_rows(options, tmp_path, small_is_large):
    both = twins(tmp_path, **options)
    step(*both, sparse=True)
    for optimizer in both:
        optimizer.select_rows(weights_of(optimizer), slice(3, None), torch.ones(9, 64))
    assert_in_files(both[0], tmp_path)
    saved = [through_file(x.state_dict()) for x in both]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    for optimizer, other in zip(both, reversed(saved), strict=True):
        optimizer.load_state_dict(other)
    assert_in_files(both[0], tmp_path)
    step(*both, sparse=True)


@on_linux
@pytest.mark.parametrize(("first", "then"), [(INT8, None), (BF16, INT8)])
def test_a_checkpoint_of_another_format(first, then, tmp_path, small_is_large):
    step(writer := twins(None, dtype=BF16, state_dtype=first, master_bits=32)[0])
    both = twins(tmp_path, dtype=BF16, state_dtype=then, master_bits=24)
    for optimizer in both:
        optimizer.load_state_dict(writer.state_dict())
    assert_in_files(both[0], tmp_path)
    step(*both)


@on_linux
def test_state_moves_into_files_after_a_copy_or_a_new_value(tmp_path, small_is_large):
    ours, plain = twins(tmp_path)
    step(ours, plain)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), copy.deepcopy(plain)
    copies[2].param_groups[0]["state_dir"] = tmp_path
    step(ours, plain, *copies)
    for optimizer in copies:
        assert_in_files(optimizer, tmp_path)
        assert "state_dir" not in through_file(optimizer.state_dict())["param_groups"][0]


def test_loading_leaves_both_checkpoints_alone(tmp_path):
    for optimizer in twins(tmp_path):
        step(optimizer)
        held, loaded = optimizer.state_dict(), through_file(optimizer.state_dict())
        loaded["state"][0]["exp_avg"] += 1
        before = [bits(x["state"][0]["exp_avg"]) for x in (held, loaded)]
        optimizer.load_state_dict(loaded)
        assert bits(optimizer.state[weights_of(optimizer)]["exp_avg"]) == before[1]
        step(optimizer)
        assert [bits(x["state"][0]["exp_avg"]) for x in (held, loaded)] == before


@on_linux
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("reader", ["ours", "theirs", "flat", "flat, in a group"])
def test_distributed_checkpoints_pass_between_files_and_memory(reader, tmp_path, small_is_large):
    models = [torch.nn.Embedding(1100, 8) for _ in range(2)]
    options = helpers.StateDictOptions(flatten_optimizer_state_dict="flat" in reader)
    group = {"state_dir": tmp_path} if "group" in reader else {}
    ours, plain = (
        fusestep.Adagrad([{"params": x.parameters(), **group}], 0.1, 0, 0, 0.5, state_dir=its)
        for x, its in zip(models, (tmp_path, None), strict=True)
    )
    step(plain)
    weights, state = helpers.get_state_dict(models[1], plain, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / "saved")
    if reader == "ours":
        fusestep.load_distributed(models[0], ours, tmp_path / "saved")
    else:
        weights, state = helpers.get_state_dict(models[0], ours, options=options)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / "saved")
        helpers.set_optimizer_state_dict(models[0], ours, state, options=options)
    assert_in_files(ours, tmp_path)
    step(ours, plain)


def test_a_directory_that_cannot_be_used_is_refused_at_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for path in (tmp_path / "missing", tmp_path / "file", ""):
        with pytest.raises(OSError, match="Adam: state_dir cannot be used"):
            twins(path)
    with pytest.raises(ValueError, match="state_dir must be"):
        twins(True)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    step(*twins("~"))


@contextmanager
def broken(how, directory, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        if how == "missing":
            directory.rmdir()
        elif how == "read-only":
            patch.setattr("tempfile.TemporaryFile", fail)
        elif how == "full":
            patch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
        else:
            resource = pytest.importorskip("resource")
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            yield
        finally:
            directory.mkdir(exist_ok=True)
            if how == "over a quota":
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("how", ["missing", "read-only", "full", "over a quota"])
def test_a_directory_that_fails_later_changes_nothing(how, tmp_path, monkeypatch):
    ours, plain = twins(tmp_path)
    step(other := copy.deepcopy(plain))
    weights_of(ours).grad, before = torch.ones(1100, 64), snapshot(ours)
    with broken(how, tmp_path, monkeypatch):
        for attempt in (ours.step, lambda: ours.load_state_dict(other.state_dict(), strict=False)):
            with pytest.raises(OSError, match="parameter 0: state_dir cannot take 281,600 bytes"):
                attempt()
    assert snapshot(ours) == before
    step(ours, plain)


@on_linux
def test_space_is_reserved_and_given_back_and_no_file_stays_open(tmp_path, monkeypatch):
    blocks, reserve = [], os.posix_fallocate

    def watched(file, *where):
        reserve(file, *where)
        blocks.append(os.fstat(file).st_blocks)

    monkeypatch.setattr(os, "posix_fallocate", watched)
    descriptors, both = len(os.listdir("/proc/self/fd")), twins(tmp_path)
    step(*both, copy.deepcopy(both[0]))
    assert len(blocks) == 4
    assert min(blocks) * 512 >= 281_600
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    both[0].state.clear()
    del both
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_cannot_change_its_parents_state_and_leaves_no_file_when_killed(tmp_path):
    ours, plain = twins(tmp_path)
    step(ours, plain)
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            with pytest.raises(RuntimeError, match="forked from"):
                ours.step()
            step(*twins(tmp_path))
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []
    step(ours, plain)


@pytest.mark.gpu
def test_parameters_on_a_gpu_are_refused(tmp_path):
    with pytest.raises(ValueError, match="state_dir is for parameters on the CPU"):
        step(fusestep.Adam([torch.ones(3, device="cuda")], state_dir=tmp_path))


def status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(x.split()[1]) << 10 for x in lines if x.startswith(key))


@contextmanager
def growing_by_less_than(size):
    """At its peak, and with the pages of mapped files."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    yield
    assert status("VmHWM") - before < size


@on_linux
@pytest.mark.parametrize("rule", [fusestep.SparseAdam, fusestep.BoundedAdagrad])
def test_a_checkpoint_before_the_first_step_takes_no_memory(rule):
    rule([torch.ones(2, 2, requires_grad=True)]).state_dict()
    optimizer = rule([weights := torch.empty(300_001, 64, requires_grad=True)])
    with growing_by_less_than(weights.nbytes // 8):
        saved = optimizer.state_dict()
    state, start = saved["state"][0].popitem()[1], 0 if rule is fusestep.SparseAdam else 0.1
    state[0, 0] += 1
    assert torch.equal((state != start).nonzero(), torch.tensor([[0, 0]]))


@on_linux
def test_loading_a_mapped_checkpoint_takes_no_memory_beyond_the_state(tmp_path, monkeypatch):
    monkeypatch.setattr("fusestep.parameters.allocation._PIECE", 1 << 22)
    weights = torch.zeros(150_000, 64)
    weights.grad = torch.sparse_coo_tensor(
        [[7]], torch.ones(1, 64), weights.shape, check_invariants=True
    )
    (optimizer := fusestep.SparseAdam([weights])).step()
    torch.save(optimizer.state_dict(), tmp_path / "saved")
    before = snapshot(optimizer)
    optimizer.step()
    saved = torch.load(tmp_path / "saved", mmap=True)
    with growing_by_less_than(weights.nbytes // 2):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer)[1] == before[1]


@on_linux
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_read_straight_into_files(tmp_path, monkeypatch):
    step(optimizer := fusestep.Adagrad((model := torch.nn.Embedding(1100, 64)).parameters()))
    dcp.save(
        {"optimizer": helpers.get_optimizer_state_dict(model, optimizer)}, checkpoint_id=tmp_path
    )
    reader = fusestep.Adagrad(model.parameters(), state_dir=tmp_path)
    loaded, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *x, **y: loaded.append(load(*x, **y)) or loaded[-1])
    fusestep.load_distributed(model, reader, tmp_path, model_key=None)
    assert [x.is_meta for x in loaded if getattr(x, "shape", ()) == (1100, 64)] == [True]
    assert snapshot(reader) == snapshot(optimizer)


@contextmanager
def anonymous_peak():
    """Linux keeps no peak of that alone, so a thread watches it."""
    seen, done = [status("RssAnon")], threading.Event()

    def watch():
        while not done.wait(0.005):
            seen.append(status("RssAnon") - seen[0])

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield lambda: max(seen[1:])
    finally:
        done.set()
        watcher.join()


@on_linux
@pytest.mark.slow
def test_8_gb_of_state_are_stepped_saved_loaded_and_stepped_again(tmp_path):
    """A twin in memory has only the rows that are named. It takes 17 GB of disk, and 5 of RAM."""
    if shutil.disk_usage(tmp_path).free < 20e9:
        pytest.skip("needs 20 GB of disk")
    table, named = torch.zeros(2**24, 64), torch.arange(0, 2**24, 257)
    twin = torch.zeros(len(named), 64)
    reference = fusestep.SparseAdam([twin])

    def train(optimizer):
        for _ in range(3):
            places, values = torch.randint(len(named), (1, 30_000)), torch.randn(30_000, 64)
            for weights, ids in ((table, named[places]), (twin, places)):
                weights.grad = torch.sparse_coo_tensor(
                    ids, values, weights.shape, check_invariants=True
                )
            optimizer.step()
            reference.step()

    try:
        with anonymous_peak() as peak:
            train(optimizer := fusestep.SparseAdam([table], state_dir=tmp_path))
            assert optimizer.state_spec().bytes > 8 * 2**30
            torch.save(optimizer.state_dict(), tmp_path / "saved")
            optimizer = fusestep.SparseAdam([table], state_dir=tmp_path)
            gc.collect()
            optimizer.load_state_dict(torch.load(tmp_path / "saved", mmap=True))
            train(optimizer)
    finally:
        (tmp_path / "saved").unlink(missing_ok=True)
    print(f"anonymous memory beyond the weights: {peak() / 1e6:.0f} MB")
    assert peak() < 1e9
    pairs = [
        (optimizer.state[table][x], reference.state[twin][x]) for x in ("exp_avg", "exp_avg_sq")
    ]
    for large, small in [(table, twin), *pairs]:
        assert torch.equal(large[named], small)
        assert large.count_nonzero() == small.count_nonzero()
