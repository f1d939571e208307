"""What the package's source may import, read from the source, so that imports inside functions count too."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

from gmmhm_fast.methods import METHODS

ROOT = Path(__file__).resolve().parents[1]
# A subpackage imports only from those on later lines. docs/contributing.md shows the same order.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"report", "experiments"},
    {"training"},
    {"evaluation", "diagnostics"},
    {"audit"},
    {"models"},
    {"artifacts", "runtime"},
    {"config"},
    {"methods"},
    {"nn", "fusion"},
    {"labels", "data"},
    {"functional"},
    {"backends"},
    {"reference", "_C", "__version__"},
    {"utils"},
]
DEPTH = {subpackage: depth for depth, layer in enumerate(LAYERS) for subpackage in layer}


@cache
def list_nodes(path):
    """Return the file's imports and comparisons."""
    nodes = ast.walk(ast.parse(path.read_bytes()))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom | ast.Compare)]


def find_imports():
    """Yield (file, dotted name) for every import, except the lazy names of the package's own __init__.py."""
    for path in sorted(set(ROOT.glob("gmmhm_fast/**/*.py")) - {ROOT / "gmmhm_fast/__init__.py"}):
        file = path.relative_to(ROOT)
        for node in list_nodes(path):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def get_subpackage(file):
    return Path(file.parts[1]).stem


def test_imports_point_one_way():
    edges = {(file, name.split(".")[1]) for file, name in find_imports() if name.startswith("gmmhm_fast.")}
    assert len(edges) > 50
    upward = [
        f"{file} imports {subpackage}"
        for file, subpackage in sorted(edges)
        if subpackage != get_subpackage(file) and DEPTH.get(subpackage, -1) <= DEPTH[get_subpackage(file)]
    ]
    assert not upward


def test_reference_imports_only_torch():
    used = {name.split(".")[0] for file, name in find_imports() if get_subpackage(file) == "reference"}
    assert used - sys.stdlib_module_names == {"torch", "gmmhm_fast"}


def test_report_does_not_import_training():
    assert not [
        name
        for file, name in find_imports()
        if get_subpackage(file) == "report" and name.startswith("gmmhm_fast.training")
    ]


def test_method_names_are_compared_nowhere():
    """Code asks `MethodSpec` instead, so that a new method needs no other change."""
    comparisons = [
        f"{path}:{node.lineno}"
        for path in ROOT.glob("gmmhm_fast/**/*.py")
        for node in list_nodes(path)
        if isinstance(node, ast.Compare)
        and any(isinstance(child, ast.Constant) and child.value in METHODS for child in ast.walk(node))
    ]
    assert not comparisons


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        requirements
        for extra, requirements in project["optional-dependencies"].items()
        if extra not in ("test", "bench", "docs", "lint")
    ]
    declared = {
        re.split(r"[^\w-]", requirement)[0]
        for requirements in (project["dependencies"], *extras)
        for requirement in requirements
    }
    declared.add("triton")  # torch's CUDA builds bring the release that fits them
    providers = packages_distributions()
    used = {name.split(".")[0] for _, name in find_imports()} - sys.stdlib_module_names - {"gmmhm_fast", "nvidia"}
    undeclared = {
        module for module in used if not declared & {name.lower() for name in providers.get(module, [module])}
    }
    assert not undeclared
