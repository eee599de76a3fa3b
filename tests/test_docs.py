"""The examples in the docs run, and the reference tables are complete."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import EVERY_RULE

from fusestep.compiler.options import Options

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {path: re.findall(r"```python\n(.*?)```", text, re.S) for path, text in PAGES.items()}


@pytest.mark.parametrize("page", [x for x in PAGES if EXAMPLES[x]], ids=lambda path: path.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLES[page]:
        exec(compile(example, str(page), "exec"), namespace)
    assert "fusestep" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[page]):
        assert (page.parent / target).exists(), target


def test_every_rule_and_option_is_in_its_table():
    assert [x for x in EVERY_RULE if f"| `{x}` |" not in PAGES[ROOT / "docs/rules.md"]] == []
    assert [x for x in Options._fields if f"`{x}`" not in PAGES[ROOT / "docs/options.md"]] == []


def test_the_manuals_shampoo_and_sgld_are_what_they_say():
    names = {"__name__": "__main__"}
    for example in EXAMPLES[ROOT / "docs/writing-rules.md"]:
        exec(example, names)

    def inverse_root(x):
        values, vectors = np.linalg.eigh(x + 1e-4 * np.eye(len(x)))
        return vectors @ np.diag(values**-0.25) @ vectors.T

    param, weight, left, right = torch.zeros(4, 3, dtype=torch.float64), 0, 0, 0
    optimizer = names["Shampoo"]([param], every=3)
    for step, param.grad in enumerate(torch.randn(7, 4, 3, dtype=torch.float64), 1):
        optimizer.step()
        g = param.grad.numpy()
        left, right = left + g @ g.T, right + g.T @ g
        if step in (1, 3, 6):
            roots = inverse_root(left), inverse_root(right)
        weight -= 0.01 * roots[0] @ g @ roots[1]
    torch.testing.assert_close(param.numpy(), weight)

    chains = torch.zeros(100_000)  # in the potential x² / 2, whose steps have this variance
    optimizer = names["SGLD"]([chains], lr=0.1)
    for _ in range(60):
        chains.grad = chains.clone()
        optimizer.step()
    assert chains.var() == pytest.approx(0.2 / (1 - 0.9**2), rel=0.02)
