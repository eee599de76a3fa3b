"""The examples in the docs run, and the reference tables are complete."""

import re
from pathlib import Path

import pytest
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
