"""Runs each example with tiny arguments, offline, and reads what it prints."""

import importlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from matplotlib.image import imread
from typer.testing import CliRunner

import fusestep

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = ["train_gpt", "compare_precision", "word2vec", "finetune_hf"]
FRUITS = ["apple", "pear", "plum", "peach", "cherry", "melon"]
METALS = ["iron", "zinc", "copper", "gold", "lead", "nickel"]


@pytest.fixture(autouse=True)
def _beside_the_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def small_gpt(monkeypatch):
    gpt = importlib.import_module("gpt")
    for name, value in {"WIDTH": 64, "LAYERS": 1, "BATCH_SIZE": 4, "HELD_OUT_BATCHES": 2}.items():
        monkeypatch.setattr(gpt, name, value)
    return gpt


@pytest.fixture
def two_topics(tmp_path):
    """A text with long stretches about fruit, and others about metals."""
    words = [topic[i] for topic in [FRUITS, METALS] * 10 for i in torch.randint(6, (1000,))]
    path = tmp_path / "topics.txt"
    path.write_text(" ".join(words))
    return path


@pytest.fixture
def tiny_model(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    letters = {chr(code): code for code in range(128)}
    tokenizer = GPT2Tokenizer(vocab=letters, merges=[], model_max_length=64)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=64, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    for part in (tokenizer, GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def run(script, *arguments, exit_code=0):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(importlib.import_module(script).main)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def table_in(output):
    rows = (re.findall(r"(?<=│)[^│]+(?=│)", line) for line in output.splitlines())
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows if row}


def numbers_in(output):
    return {name: [float(x.rstrip("%")) for x in row] for name, row in table_in(output).items()}


def assert_both_learn_alike(output, drop):
    rows = numbers_in(output)
    assert list(rows) == ["fusestep.AdamW", "torch.optim.AdamW (fused)"]
    ours, theirs = rows.values()
    assert ours[:2] == pytest.approx(theirs[:2], abs=2e-3)
    for before, after, optimizer_time, step_time, share in rows.values():
        assert after < before - drop
        assert 0 < optimizer_time <= step_time
        assert 0 < share < 100


def test_the_demo_learns_as_torch_does_and_saves_a_plot(fast_device):
    output = run("train_gpt", "--steps", 10, "--device", fast_device)
    assert_both_learn_alike(output, drop=1.5)
    assert imread("out/train_gpt.png").std() > 0


@pytest.mark.parametrize("name", fusestep.optimizers())
@pytest.mark.sampled(8)
def test_every_rule_has_settings_that_lower_the_loss(name, small_gpt, monkeypatch):
    monkeypatch.setattr("plots.save", lambda *_: None)  # drawing takes longer than training
    rows = numbers_in(run("train_gpt", "--optimizer", name.upper(), "--steps", 20))
    assert next(iter(rows)) == f"fusestep.{name}"
    for before, after, *_ in rows.values():
        assert after < before - 0.3


@pytest.mark.parametrize(
    ("device", "processes"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
@pytest.mark.slow
def test_the_demo_runs_sharded_under_torchrun(device, processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [EXAMPLES / "train_gpt.py", "--fsdp", "--steps=5", f"--device={device}"]
    with subprocess.Popen([*torchrun, *loopback, *script], stdout=subprocess.PIPE) as launcher:
        try:
            output = launcher.communicate(timeout=180)[0].decode()
        finally:
            launcher.terminate()  # and not kill, which would leave its workers behind
    assert launcher.returncode == 0
    assert_both_learn_alike(output, drop=1)
    assert output.count("Saved") == 1


def test_each_storage_format_follows_float32_in_fewer_bytes(small_gpt):
    rows = numbers_in(run("compare_precision", "--steps", 10, "--seeds", 2))
    assert len(rows) == 9
    wide_bytes, wide_loss, spread, *_ = rows.pop("float32")
    assert wide_bytes == 16
    assert wide_loss < 4.8  # from ln 256 = 5.5
    assert spread > 0
    for size, loss, _, gap, _ in rows.values():
        assert size <= 12
        assert gap == pytest.approx(100 * (loss / wide_loss - 1), abs=0.02)
        assert abs(gap) < 2
    assert imread("out/precision.png").std() > 0


def test_nearly_all_of_the_gpt_is_large_enough_for_int8_state():
    params = list(importlib.import_module("gpt").GPT(seed=0).bfloat16().parameters())
    spec = fusestep.AdamW(params, state_dtype=torch.int8).state_spec()
    wide = sum(x.bytes // x.dtype.itemsize for x in spec if x.dtype != torch.int8)
    assert wide < 0.01 * 2 * sum(p.numel() for p in params)


def zeros_in(output):
    return float(re.search(r"Exact zeros.*: (.*)%", output)[1])


def test_word2vec_puts_words_of_one_topic_together(two_topics):
    output = run("word2vec", "--text", two_topics, "--steps", 60, "--word=Plum", "--word=zinc")
    nearest = {word: set(cell.split(", ")) for word, (cell,) in table_in(output).items()}
    assert nearest == {"plum": set(FRUITS) - {"plum"}, "zinc": set(METALS) - {"zinc"}}


def test_word2vec_learns_and_gets_its_zeros_from_l1():
    plain, sparse = (run("word2vec", "--steps", 150, *more) for more in (["--l1=0"], []))
    before, after = map(float, re.search(r"Loss: (.*) to (.*)", sparse).groups())
    assert after < before - 0.5
    assert zeros_in(plain) == 0 < zeros_in(sparse)


def test_fine_tuning_learns_as_torch_does(tiny_model, two_topics):
    output = run("finetune_hf", "--model", tiny_model, "--text", two_topics)
    assert_both_learn_alike(output, drop=0.1)


def test_fine_tuning_inside_backward_has_the_same_loss(tiny_model, two_topics):
    output = run("finetune_hf", "--model", tiny_model, "--text", two_topics, "--in-backward")
    separate, inside = numbers_in(output).values()
    assert separate[:2] == inside[:2]
    assert 0 < inside[3] <= separate[3]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "does not exist"), (b"", "too short"), (b"Hi.", "too short"), (b"caf\xe9", "UTF-8")],
)
def test_a_bad_text_is_refused(script, content, complaint, request):
    if content is not None:
        Path("text").write_bytes(content)
    model = ["--model", request.getfixturevalue("tiny_model")] if script == "finetune_hf" else []
    assert complaint in run(script, "--text", "text", *model, exit_code=2)


def test_the_shortest_text_is_enough(small_gpt):
    Path("text").write_text("é" * 5 * (small_gpt.CONTEXT + 1), encoding="utf-8")
    assert_both_learn_alike(run("train_gpt", "--text", "text", "--steps", 1), drop=0.1)


@pytest.mark.parametrize(
    ("script", "argument", "complaint"),
    [
        ("train_gpt", "--optimizer=Adom", "'Adom' is not one of AdaBelief"),
        ("train_gpt", "--fsdp", "torchrun"),
        ("train_gpt", "--steps=0", "--steps"),
        ("train_gpt", "--device=abacus", "abacus"),
        ("train_gpt", "--device=cuda:99", "--device"),
        ("word2vec", "--word=marmalade", "'marmalade' occurs fewer than"),
        ("finetune_hf", "--model=.", "--model"),
    ],
)
def test_a_bad_argument_is_refused(script, argument, complaint):
    assert complaint in run(script, argument, exit_code=2)


def test_a_context_longer_than_the_models_is_refused(tiny_model):
    assert "at most 64" in run("finetune_hf", "--model", tiny_model, "--context=65", exit_code=2)


@pytest.mark.usefixtures("small_gpt")
def test_the_demo_reaches_one_loss_in_each_pair():
    output = run("demo", "--steps", 4, "--width", 32)
    losses = [row[1] for row in numbers_in(output).values()]
    assert losses[::2] == pytest.approx(losses[1::2], abs=0.002)
    assert output.count("the whole step") == 2


def test_the_equation_is_solved_by_both(monkeypatch):
    monkeypatch.setattr(importlib.import_module("pinn"), "RATES", (3e-3,))
    assert numbers_in(run("pinn", "--seconds", 0.05)).keys() == {"Adam", "SOAP"}
    assert imread("out/pinn.png").std()


def test_the_bad_batch_is_skipped(small_gpt):
    corpus, watching = small_gpt.byte_corpus(None, "cpu"), importlib.import_module("watching")
    *_, ratios, names, skipped = watching.watched(
        "AdamW", 60, corpus, skip_spikes=6, spike_window=16
    )
    assert skipped >= 1
    assert ratios.shape == (60, len(names))
    assert not ratios[40].any()
    run("train_gpt", "--watch", "--steps", 3)
    assert imread("out/train_gpt.png").std()
