"""How the source is arranged, and the private PyTorch names that it relies on."""

import ast
import re
from pathlib import Path

import torch
from oracle import EVERY_RULE

import fusestep
from fusestep.host import torch_private

SOURCE = Path(fusestep.__file__).parent
LAYERS = """
    host language compiler backends parameters runtime checkpoint tables optim
    functional schedules fusing rules recipes integrations check bench cli
""".split()  # noqa: SIM905
layer = LAYERS.index


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fusestep"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if not own.startswith("__"):
            assert [name for name in imported_by(path) if layer(name) > layer(own)] == [], path


def test_shipped_rules_use_nothing_that_users_cannot_import():
    for path in (SOURCE / "rules").glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        for node in (x for x in nodes if isinstance(x, ast.ImportFrom)):
            is_math = node.module.startswith("fusestep.rules.") and "markers" not in node.module
            if node.module.startswith("fusestep") and not is_math:
                assert {x.name for x in node.names} <= set(fusestep.__all__), path


def test_back_ends_know_no_rule_option_or_format():
    words = [*EVERY_RULE, "max_grad_norm", "master_bits", "state_dtype", "compiler.storage"]
    for path in (SOURCE / "backends").rglob("*.py"):
        assert not re.findall(rf"\b({'|'.join(words)})\b", path.read_text(encoding="utf-8")), path


def test_private_pytorch_names_stay_in_one_folder():
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("host/*.py")):
        assert not re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]", path.read_text(encoding="utf-8")), (
            path
        )


def test_entries_are_read_without_coalescing():
    sparse = torch.sparse_coo_tensor([[1, 0, 1]], [4.0, 5.0, 6.0], check_invariants=True)
    assert [x.tolist() for x in torch_private.entries(sparse)] == [[[1, 0, 1]], [4, 5, 6]]
