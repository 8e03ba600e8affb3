"""Imports run one way, and the parts that promise to be light are."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ("errors", "tuning")
MAY_IMPORT = {
    "structgen/cli": {*SHARED, "host", "server", "engine", "client", "models", "training", "structgen_grammars"},
    "structgen/training": {"tuning", "client", "engine", "models", "structgen_grammars"},
    "structgen/server": {"host", "ray_cluster", "engine", "client", "structgen_grammars"},
    "structgen/engine": {*SHARED, "host", "models", "structgen_grammars", "structgen_kernels"},
    "structgen/models": {*SHARED, "host", "structgen_kernels"},
    "structgen/host": set(),
    # The engine is for an in-process Engine. A test below shows that this loads no torch.
    "structgen/client": {*SHARED, "engine", "host"},
    "grammars/structgen_grammars": set(),
    "kernels/structgen_kernels": set(),
}


def names_imported_by(path):
    """Dotted names, also from inside functions and under TYPE_CHECKING. Any module may read the version."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names if alias.name != "__version__")


def parts_imported_by(path):
    for top, *rest in (name.split(".") for name in names_imported_by(path)):
        if top == "structgen":
            yield rest[0] if rest else top
        elif top.startswith("structgen_"):
            yield top


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip()


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    allowed = MAY_IMPORT[folder] | {Path(folder).name}
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert not {(path.name, part) for path in files for part in parts_imported_by(path) if part not in allowed}


def test_no_modules_import_each_other_in_a_circle():
    packages = [ROOT / "structgen", ROOT / "grammars/structgen_grammars", ROOT / "kernels/structgen_kernels"]
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for package in packages
        for path in package.rglob("*.py")
    }
    imports = {
        module: {name if name in paths else name.rpartition(".")[0] for name in names_imported_by(path)}
        for module, path in paths.items()
    }
    assert "structgen.errors" in imports["structgen.engine.errors"]
    graphlib.TopologicalSorter(imports).prepare()  # Raises a CycleError that lists the circle.


def test_clients_and_grammars_load_no_torch():
    code = (
        "import sys; from structgen import AsyncClient, Client, GrammarCompiler;"
        "print([name for name in ('torch', 'transformers', 'fastapi') if name in sys.modules])"
    )
    assert run_python(code) == "[]"


def test_the_bare_folders_are_no_packages():
    """A top-level package named `kernels` would shadow Hugging Face's, which transformers imports."""
    assert not [folder for folder in ("kernels", "grammars") if (ROOT / folder / "__init__.py").exists()]
