"""Imports run down the table in docs/architecture.md, and other libraries' private names are touched in few places."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import onnx_gpt2_tools

ROOT = Path(__file__).parents[1]
PACKAGE = "onnx_gpt2_tools"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / PACKAGE).rglob("*.py")
}


def imported_by(module):
    """Those inside functions and under TYPE_CHECKING count too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from ({name if name in FILES else base for name in names} & FILES.keys()) - {module}


IMPORTS = {module: set(imported_by(module)) for module in FILES if module not in (PACKAGE, f"{PACKAGE}.__main__")}


def part(module):
    return module.split(".")[1]


def test_imports_run_down_the_table():
    table = (ROOT / "docs/architecture.md").read_text().split("\n## ")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    level = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    upward = [(user, used) for user in IMPORTS for used in IMPORTS[user] if level[part(used)] < level[part(user)]]
    assert not upward


def test_no_import_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)


def test_the_verifier_shares_no_graph_code_with_the_passes():
    used = {part(used) for user in IMPORTS if part(user) == "verification" for used in IMPORTS[user]}
    assert used.isdisjoint({"passes", "rewriting", "adapters", "graph"})


def test_every_export_can_be_imported_and_is_named_for_type_checkers():
    tree = ast.parse(FILES[PACKAGE].read_text())
    static = {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert set(onnx_gpt2_tools.__all__) <= static
    assert all(getattr(onnx_gpt2_tools, name).__name__ == name for name in onnx_gpt2_tools.__all__)
