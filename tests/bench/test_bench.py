"""The benchmark's structure and its checks, at a tiny scale. Nothing here depends on a speed."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import RULES
from typer.testing import CliRunner

import fusestep
from fusestep.bench import contenders, goals, memory, models, roof, suites, timing
from fusestep.bench.check import WrongResult, check
from fusestep.bench.contenders import FUSED, FUSESTEP, Contender, Stepper, Work
from fusestep.bench.entrant import Candidate, Entrant
from fusestep.bench.session import Session
from fusestep.bench.trials import Race
from fusestep.cli.main import app

CPU = torch.device("cpu")
ADAMW = Work(fusestep.AdamW, models.alike(3, 5000))
COMPILING = ["compiled", "compiled-first-step"]
QUICK = [name for name in suites.SUITES if name not in (*COMPILING, "foreign")]


def bench(*words, status=0):
    tiny = ["--scale", "0.002", "--repeats", "1", "--device", "cpu"]
    result = CliRunner().invoke(app, ["bench", *tiny, *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def race(*rivals, work=ADAMW):
    entries = {x.name: Candidate(x, work) for x in (FUSESTEP, *rivals)}
    return {row["label"]: row for row in Race("", entries).run(Session(CPU, 1, 2))}


def assert_sound(report, names):
    assert list(dict.fromkeys(result["suite"] for result in report["results"])) == names
    for result in report["results"]:
        for row in result["rows"]:
            if row["contender"].startswith(("fusestep", "torch.", "roof")):
                assert row["status"] == "ok", row
                figures = {"seconds", "first_step_seconds", "grown_bytes", "gb_per_s"}
                assert row.keys() & {*figures, "bytes_per_parameter"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    file = tmp_path_factory.mktemp("bench") / "results.json"
    file.write_text(bench(*QUICK, "--rule", "lamb", "--json").stdout)
    return file


def test_every_suite_runs_and_judges_its_targets(saved):
    report = json.loads(saved.read_text())
    assert_sound(report, QUICK)
    assert report["machine"]["versions"]["torch"] == torch.__version__
    assert report["machine"]["torch_add_gb_per_s"] > 0
    assert len([result for result in report["results"] if result["suite"] == "rules"]) == 4
    for target in (x for result in report["results"] for x in result["targets"]):
        assert target["value"] is not None
        assert (target["met"] is None) == (target["at_least"] is target["at_most"] is None)


def test_another_librarys_classes_are_timed_and_drawn(tmp_path):
    rules = "--rule", "torch.optim:Adamax", "--rule", "torch.optim:Rprop"
    report = json.loads(bench(*rules, "--json", "--chart", tmp_path / "gains.png").stdout)
    assert_sound(report, ["foreign"])
    assert [x["targets"][0]["value"] for x in report["results"] if not x["rows"]] == [2, 2]
    assert (tmp_path / "gains.png").stat().st_size


@pytest.mark.slow
def test_the_suites_that_compile_peers():
    assert_sound(json.loads(bench(*COMPILING, "--json").stdout), COMPILING)


@pytest.mark.gpu
def test_every_suite_runs_on_a_gpu():
    output = bench(*QUICK, "--rule", "lamb", "--json", "--device", "cuda").stdout
    assert_sound(json.loads(output), [name for name in QUICK if name != "arithmetic"])


@pytest.mark.parametrize(("device", "model"), [("cpu", "distilgpt2"), ("cuda", "gpt2-xl")])
def test_all_rules_are_planned_for_each_device(device, model):
    session = Session(torch.device(device), 1, 1)
    planned = suites.trials(suites.named(["all"]), session, {})
    works = [trial.entries["fusestep"].work for suite, trial in planned if suite == "rules"]
    assert {work.model.name for work in works} == {model}
    kinds = {(work.rule, work.dtype, work.max_grad_norm) for work in works}
    assert len(kinds) == 4 * len(RULES)
    assert len({(suite, trial.title) for suite, trial in planned}) == len(planned)


def test_models_have_their_published_sizes():
    sizes = [models.gpt(name, 1).elements for name in ("distilgpt2", "gpt2", "gpt2-xl")]
    assert sizes == [81_912_576, 124_439_808, 1_557_611_200]


def test_saved_results_are_shown_and_drawn(saved, tmp_path):
    text = bench("--load", saved, "--chart", tmp_path / "chart.svg").stdout
    for result in json.loads(saved.read_text())["results"]:
        assert result["title"] in text
    assert "FlashOptim: skipped" in text
    assert "torch.optim fused" in (tmp_path / "chart.svg").read_text()


def test_saved_results_are_merged_and_chosen(saved, tmp_path):
    def suites_of(*words):
        return [x["suite"] for x in json.loads(bench(*words, "--json").stdout)["results"]]

    twice = ["--load", saved, "--load", saved]
    assert suites_of("clipping", "rmsprop", *twice) == ["clipping", "rmsprop"]
    assert "no results of compiled" in bench("compiled", *twice, status=2).stderr
    other = tmp_path / "other.json"
    for content, cause in [
        (json.dumps(json.loads(saved.read_text()) | {"scale": 1}), "differ"),
        ("[]", "not the output"),
        ("table", "not JSON"),
    ]:
        other.write_text(content)
        assert cause in bench("--load", saved, "--load", other, status=2).stderr


def altered(name, **changes):
    return Contender(name, lambda work, params: FUSED.build(replace(work, **changes), params))


def idle(work, params):
    return Stepper(torch.optim.AdamW(params), lambda: None)


def skips_an_element(work, params):
    optimizer, step = FUSED.build(work, params)

    def partial_step():
        last = params[-1][-1].item()
        step()
        params[-1].data[-1] = last

    return Stepper(optimizer, partial_step)


def without_decay(work, params):
    return FUSED.build(replace(work, arguments={**work.arguments, "weight_decay": 0}), params)


@pytest.mark.parametrize(
    ("contender", "work"),
    [
        (Contender("idle", idle), ADAMW),
        (Contender("idle", idle), replace(ADAMW, rule=fusestep.Lars, dtype=torch.bfloat16)),
        (Contender("idle", idle), Work(fusestep.SparseAdam, models.table(9, 9, skewed=True))),
        (Contender("skips an element", skips_an_element), ADAMW),
        (Contender("no decay", without_decay), ADAMW),
        (altered("no clipping", max_grad_norm=None), replace(ADAMW, max_grad_norm=1.0)),
    ],
)
def test_the_check_catches_a_wrong_contender(contender, work):
    with pytest.raises(WrongResult, match="off the float64"):
        check(contender, work, CPU)


@pytest.mark.parametrize("rule", RULES.values())
@pytest.mark.sampled(4)
def test_the_check_passes_every_rule(rule):
    work = replace(ADAMW, rule=rule, dtype=torch.bfloat16, max_grad_norm=1.0)
    assert not check(FUSESTEP, work, CPU).spoils_gradients


def test_only_right_contenders_are_timed():
    def crashes(work, params):
        raise RuntimeError("no kernel\nfor this")

    rows = race(
        FUSED,
        Contender("idle", idle),
        Contender("crashes", crashes),
        Contender("absent", idle, package="fusestep_absent_peer"),
    )
    assert {label: (row["status"], "seconds" in row) for label, row in rows.items()} == {
        "fusestep": ("ok", True),
        FUSED.name: ("ok", True),
        "roof": ("ok", True),
        "idle": ("wrong", False),
        "crashes": ("failed", False),
        "absent": ("skipped", False),
    }
    assert rows["crashes"]["note"] == "RuntimeError: no kernel"
    assert goals.speedup("idle", at_least=1).judge(list(rows.values()))["met"] is None
    assert rows["fusestep"]["bytes_moved"] == 28 * ADAMW.model.elements
    assert rows["fusestep"]["bytes_per_parameter"] == pytest.approx(16, abs=0.01)


def test_a_wrong_result_of_our_own_is_an_error_after_clean_json(monkeypatch):
    def chatty(work, params):
        print("not JSON")
        return idle(work, params)

    monkeypatch.setattr(suites, "FUSESTEP", replace(FUSESTEP, build=chatty))
    result = bench("clipping", "--json", status=2)
    assert json.loads(result.stdout)["results"][0]["rows"][0]["status"] == "wrong"
    assert "off the float64" in result.stderr.splitlines()[-1]


def test_times_on_weights_that_overflowed_do_not_count():
    class Diverging(fusestep.Optimizer):
        def update(self, p, g):
            p *= 1e10

    assert race(work=replace(ADAMW, rule=Diverging))["fusestep"]["status"] == "failed"


def test_targets_are_judged_against_their_bounds():
    times = {"fusestep": 2.0, "slow": 9.0, "fast": 5.0}
    rows = [{"label": label, "status": "ok", "seconds": x} for label, x in times.items()]
    assert goals.speedup("slow", "fast", at_least=2.5).judge(rows)["met"] is True
    assert goals.speedup("slow", "fast", at_least=2.6).judge(rows)["met"] is False
    assert goals.ratio("", "slow", "fusestep", at_most=4).judge(rows)["met"] is False


def entrant(contender, work):
    tensors = models.Tensors(work.model, work.dtype, CPU)
    tensors.reset_weights()
    return Entrant(Candidate(contender, work), tensors, check(contender, work, CPU))


def test_gradients_that_a_contender_spoils_are_restored():
    clipping = entrant(FUSED, replace(ADAMW, max_grad_norm=1e-3))
    before = clipping.params[0].grad.clone()
    timing.seconds(clipping.timed, CPU)
    assert clipping.params[0].grad.equal(before)


def test_training_moves_every_gradient_and_the_rate():
    training = entrant(FUSESTEP, replace(ADAMW, churn=True))

    def now():
        return [
            training.optimizer.param_groups[0]["lr"],
            *(x.grad.data_ptr() for x in training.params),
        ]

    for _ in range(3):
        before = now()
        timing.seconds(training.timed, CPU)
        assert all(old != new for old, new in zip(before, now(), strict=True))


@pytest.mark.parametrize(
    "work",
    [
        replace(ADAMW, max_grad_norm=1.0),
        replace(ADAMW, rule=fusestep.Lamb, dtype=torch.bfloat16),
        replace(
            ADAMW, dtype=torch.bfloat16, storage={"state_dtype": torch.int8, "master_bits": 24}
        ),
    ],
)
def test_the_roof_moves_the_same_bytes_and_changes_none(work):
    ours = entrant(FUSESTEP, work)
    ours.timed.step()
    (bucket,) = ours.optimizer._engine.plan.buckets
    moved = sum(
        launcher.program.stages[index].bytes_per_element * sum(x.width for x in launcher.shapes)
        for launcher, index, _ in roof._launches(bucket, ours.optimizer)
    )
    assert moved == roof.bytes_moved(ours.optimizer)
    tensors = [x for param in ours.params for x in (param, *ours.optimizer.state[param].values())]
    before = [x.clone() for x in tensors]
    roof.loop(ours.optimizer).run()
    assert all(map(torch.equal, tensors, before))


def test_the_roof_really_loads_and_stores():
    """With ones in place of its zero, each stored value must gain the gradient's bits."""
    ours = entrant(FUSESTEP, ADAMW)
    ours.timed.step()
    ((launcher, _, _),) = roof._launches(ours.optimizer._engine.plan.buckets[0], ours.optimizer)
    expected = [x.detach().view(torch.int32) + x.grad.view(torch.int32) for x in ours.params]
    launcher.scratch.fill_(-1)
    launcher.run(0)
    assert all(
        x.detach().view(torch.int32).equal(y) for x, y in zip(ours.params, expected, strict=True)
    )


def out_of_memory(*arguments, **options):
    raise torch.OutOfMemoryError("no room")


def test_a_roof_that_does_not_fit_costs_no_other_figure(monkeypatch):
    monkeypatch.setattr(roof, "loop", out_of_memory)
    rows = race(FUSED)
    assert rows.pop("roof")["note"] == "OutOfMemoryError: no room"
    assert all(row["seconds"] > 0 and "share_of_roof" not in row for row in rows.values())


def test_a_trial_that_fails_costs_no_other_trial(monkeypatch):
    take_turns = timing.take_turns

    def fails_once(timed, *arguments):
        is_rmsprop = FUSED.name not in timed and FUSESTEP.name in timed
        return (out_of_memory if is_rmsprop else take_turns)(timed, *arguments)

    monkeypatch.setattr(timing, "take_turns", fails_once)
    report = json.loads(bench("bfloat16", "rmsprop", "--json", status=2).stdout)
    assert [{row["status"] for row in x["rows"]} for x in report["results"]] == [{"ok"}, {"failed"}]


def test_the_copy_roof_scales_to_the_bytes_of_the_step():
    assert roof.copy(size=4000, moved=24_000, device=CPU).factor == 3


@pytest.mark.parametrize("allocate", [torch.ones, lambda count: np.ones(count, np.float32)])
def test_peak_memory_is_the_peak_and_not_the_sum(allocate):
    def action():
        for _ in range(3):
            allocate(10**6)

    assert memory.peak_extra_bytes(action, CPU) == pytest.approx(4e6, rel=0.02)


def test_held_memory_counts_each_storage_once():
    tensor = torch.zeros(100)
    assert memory.held_bytes({"a": [tensor, tensor[:10]], "b": (torch.zeros(5), None)}) == 420


def test_contenders_take_turns_at_going_first():
    order = []
    timed = {x: timing.Timed(lambda x=x: order.append(x)) for x in contenders.BY_NAME}
    timing.take_turns(timed, 3, CPU)
    turns, names = order[:: timing._MOST_STEPS_IN_A_TURN], list(timed)
    assert turns == [x for shift in (0, -1, -2) for x in names[shift:] + names[:shift]]


@pytest.mark.parametrize(("renews", "turn"), [(False, "|ssssssssss|"), (True, "|s|r")])
def test_a_gpu_is_waited_for_only_where_the_clock_stops(renews, turn, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("|"))
    timed = timing.Timed(
        lambda: events.append("s"), (lambda: events.append("r")) if renews else None
    )
    timing.take_turns({"ours": timed}, 1, torch.device("cuda"))
    assert set("".join(events).split(turn)) == {""}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_load_as_powershell_saves_them(saved, encoding, tmp_path):
    (tmp_path / "resaved.json").write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    assert bench("--load", tmp_path / "resaved.json").stdout == bench("--load", saved).stdout
