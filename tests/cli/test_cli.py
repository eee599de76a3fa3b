import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from conftest import needs_triton
from typer.testing import CliRunner

import fusestep
from fusestep.cli import arguments, encoding, units
from fusestep.cli.main import app


def run(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def own_rules(tmp_path, monkeypatch):
    source = '''
        import fusestep

        class Signum(fusestep.Optimizer):
            """Steps by [bold]sign[/] :smile:."""

            display_name = "[red]signs[/blue]"
            lr: float = 1e-3

            def update(self, p, g, average):
                p -= self.lr * average.lerp_(g, 0.1).sign()

        class Branching(fusestep.Optimizer):
            def update(self, p, g):
                if g > 0:
                    p -= g
    '''
    (tmp_path / "own_rules.py").write_text(textwrap.dedent(source))
    (tmp_path / "broken_rules.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "own_rules.py"
    sys.modules.pop("own_rules", None)


def test_list_shows_what_each_optimizer_reports():
    text = " ".join(run("list", "--shape", "100,64").split())
    place = 0
    for name, rule in fusestep.optimizers().items():
        place = text.index(name, place)
        assert rule.display_name in text
        for state in rule([torch.zeros(100, 64)]).state_spec():
            dtype = arguments.dtype_name(state.dtype)
            start = state.start if state.start == "identity" else f"{state.start:g}"
            line = f"{state.name} {state.extent} {dtype} {start} {state.bytes:,}"
            place = text.index(line, place)


def test_explain_agrees_with_a_real_optimizer():
    param = torch.zeros(100, 64, dtype=torch.bfloat16)
    optimizer = fusestep.AdamW([param], max_grad_norm=1, state_dtype=torch.int8, amsgrad=True)
    options = "--set max_grad_norm=1 --set state_dtype=int8 --set amsgrad=true"
    text = run(*f"explain aDaMw --shape 100x64 --dtype bf16 {options}".split())
    assert optimizer.explain() in text


def test_explain_sizes_a_table_that_no_machine_could_hold():
    text = run("explain", "adam", "--shape", "1e13,64", "--sparse", "--no-code")
    assert f"{10**13 * 64 * 4:,}" in text
    assert "each listed row once" in text
    assert "code of stage" not in text


@pytest.mark.parametrize(
    ("option", "name", "shown"),
    [
        pytest.param("--backend", "gpu", "tl.load", marks=needs_triton),
        pytest.param("--device", "cuda", "back end: gpu", marks=needs_triton),
        ("--backend", "eager", "back end: eager"),
    ],
)
def test_explain_shows_any_back_end(option, name, shown):
    assert shown in run("explain", "lion", option, name)


@pytest.mark.parametrize(
    "text",
    ["100000000,64", "100_000_000x64", "1e8,64", "1E8 X 64", "(1e8, 64)", "0.1e9 64", "[1e8×64]"],
)
def test_shapes_as_people_type_them(text):
    assert arguments.shape(text) == (100_000_000, 64)


def test_settings_as_people_type_them():
    typed = ["betas=0.8,0.9", "lr = 1e-2", "activation=tanh", "lazy=None", "state_dtype=torch.int8"]
    assert arguments.settings(fusestep.ProximalYogi, typed) == {
        "betas": (0.8, 0.9),
        "lr": 0.01,
        "activation": "tanh",
        "lazy": None,
        "state_dtype": torch.int8,
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("explain adamv", "did you mean Adam"),
        ("explain lbfgs", "use torch.optim.LBFGS"),
        ("explain [/bold]", "'[/bold]'"),
        ("explain adam --shape 1.5,3", "not a shape"),
        ("explain adam --shape -1", "not a shape"),
        ("explain adam --shape 100,000,000", "not a shape"),
        ("explain adam --shape 1,500x64", "not a shape"),
        ("explain adam --shape 1e30", "more elements"),
        ("explain adam --dtype int8", "float32"),
        ("explain adam --backend tpu", "'tpu'"),
        ("explain adam --set lr", "key=value"),
        ("explain adam --set lr=-1", "lr must be"),
        ("explain adam --set lr=[red]", "'[red]'"),
        ("explain adam --set beta=0.9", "did you mean betas"),
        ("explain lamb --sparse --set lazy=true", "lazy"),
        ("list --shape x", "not a shape"),
        ("bench adam", "no suite is called 'adam'"),
        ("bench --rule nope", "no optimizer is called"),
        ("bench sparse --rule lion", "--rule applies only"),
        ("bench --repeats 0", "--repeats"),
        ("bench --scale nan", "--scale"),
        ("bench --device tpu", "'tpu'"),
        ("bench --device cuda:99", "no device 'cuda:99'"),
        ("bench --chart chart.txt", ".png"),
        ("bench --chart no/such/chart.png", "does not exist"),
        ("bench --load no-such.json", "no-such.json"),
    ],
)
def test_bad_input_is_one_line(words, cause):
    assert cause in refusal(*words.split())


def test_a_users_rule_is_explained_with_its_text_as_it_is(own_rules):
    for name in ("own_rules:Signum", f"{own_rules}:Signum"):
        text = run("explain", name, "--no-code")
        assert "Steps by [bold]sign[/] :smile:." in text
        assert text.count("[red]signs[/blue]") == 2
        assert "average" in text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("own_rules:Missing", "no subclass"),
        ("own_rules:fusestep", "no subclass"),
        ("own_rules:Branching", "if g > 0"),
        ("broken_rules:Any", "ZeroDivisionError"),
        ("absent_rules:Any", "cannot import"),
    ],
)
@pytest.mark.usefixtures("own_rules")
def test_a_users_broken_rule_is_one_line(name, cause):
    assert cause in refusal("explain", name)


def test_units():
    assert [units.size(x) for x in (8, 999_900, 25.6e9)] == ["8 B", "1,000 kB", "25.6 GB"]
    assert [units.duration(x) for x in (2e-6, 0.0751, 34)] == ["2 µs", "75.1 ms", "34 s"]


def test_runs_as_a_module_and_imports_nothing_optional():
    command = [sys.executable, "-X", "importtime", "-m", "fusestep", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "first-step" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"matplotlib", "triton", "pytorch_optimizer"}


@pytest.mark.parametrize("charset", ["cp1252", "cp437", "cp932"])
def test_a_pipe_whose_encoding_lacks_the_symbols_of_equations(charset):
    def printed(*words):
        result = CliRunner(charset=charset).invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout_bytes.decode(charset)

    assert "exp_avg_sq" in printed("explain", "AdamW", "--no-code")
    assert "first-step" in printed("bench", "--help")
    assert "bench" in printed("--help")


def test_every_symbol_in_the_source_has_a_spelling():
    sources = Path(fusestep.__file__).parent.rglob("*.py")
    symbols = "".join({x for path in sources for x in path.read_text("utf-8") if not x.isascii()})
    encoding.spell_what_cannot_be_encoded()
    assert b"\\" not in symbols.encode("ascii", "fusestep.spell")
    assert "m ← β·√Δ 雪".encode("ascii", "fusestep.spell") == rb"m <- beta*sqrtDelta \u96ea"
