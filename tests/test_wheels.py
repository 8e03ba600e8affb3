"""The whole wheel and the light one: what they hold, and the light one in an environment of its own."""

import json
import os
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.server.live import live_server
from tests.test_layering import ROOT, names_imported_by

WHOLE, LIGHT = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in (".", "light"))
LIGHT_REQUIREMENTS = LIGHT["dependencies"] + LIGHT["optional-dependencies"]["files"]
NEEDS_THE_WHOLE = (
    "needs the whole of structgen, and only its client is installed. "
    "In a clone of structgen, run: pip uninstall structgen-client && pip install .\n"
)


def files_of_wheel(project, folder):
    (wheel,) = WheelBuilder(str(project)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def files_under(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package.parent).as_posix() for path in paths}


@pytest.fixture(scope="module")
def light_files(tmp_path_factory):
    return files_of_wheel(ROOT / "light", tmp_path_factory.mktemp("wheel"))


def test_the_whole_wheel_holds_every_file_of_the_packages(tmp_path):
    packages = ("structgen", "grammars/structgen_grammars", "kernels/structgen_kernels")
    files = files_of_wheel(ROOT, tmp_path)
    assert files == {name for package in packages for name in files_under(ROOT / package)}
    assert "structgen/server/playground/page/index.html" in files


def test_the_light_wheel_holds_the_client_and_all_that_it_imports_but_the_engine(light_files):
    assert {f"structgen/{name}" for name in files_under(ROOT / "structgen/client")} <= light_files
    modules = {name.removesuffix(".py").replace("/", ".") for name in light_files}
    sources = [ROOT / name for name in light_files - {"structgen/__init__.py"} if name.endswith(".py")]
    imported = {name for path in sources for name in names_imported_by(path)}
    lacking = {name for name in imported if modules.isdisjoint({name, name.rpartition(".")[0]})}
    assert {name.split(".")[1] for name in lacking if name.startswith("structgen.")} == {"engine", "models"}


def test_the_light_wheel_requires_what_it_imports_in_the_whole_ones_versions(light_files):
    def names(requirements):
        return {canonicalize_name(Requirement(line).name) for line in requirements}

    owners = packages_distributions()

    def distributions(modules):
        tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"pydantic_core"}
        return {canonicalize_name(owners[top][0]) for top in tops if not top.startswith("structgen")}

    assert set(LIGHT_REQUIREMENTS) <= set(WHOLE["dependencies"])
    assert [LIGHT[key] for key in ("requires-python", "scripts")] == [WHOLE["requires-python"], WHOLE["scripts"]]
    sources = [ROOT / name for name in light_files if name.endswith(".py")]
    assert distributions(name for path in sources for name in names_imported_by(path)) == names(LIGHT_REQUIREMENTS)


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """Runs a program of a new environment, into which the light project went by way of its sdist."""
    folder = tmp_path_factory.mktemp("light")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    (sdist,) = SdistBuilder(str(ROOT / "light")).build(directory=str(folder))
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", sdist], env=environment, check=True)

    def run(program, *arguments, cwd=folder):
        command = [folder / "venv/bin" / program, *arguments]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    return run


def test_a_light_install_extracts_against_a_server(light, tiny_model_dir, tmp_path):
    assert "No module named 'torch'" in light("python", "-c", "import torch").stderr
    quote = {"type": "string", "maxLength": 12, "minLength": 1, "x-verbatim": True}
    schema = {"type": "object", "properties": {"who": quote, "day": {"type": "string", "format": "date"}}}
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"required": ["who", "day"]}))
    texts = ["Kenji Mori came on 3 March 2024.", "Zoë left on 25/12/2018."]
    (tmp_path / "in.csv").write_text("\n".join(["text", *texts]), encoding="utf-8")
    with live_server(tiny_model_dir) as server:
        arguments = ["extract", "in.csv", "--schema", "schema.json", "-o", "out.jsonl", "--url", server.url]
        done = light("structgen", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    records = map(json.loads, (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines())
    assert all(record["value"]["who"] in text for record, text in zip(records, texts, strict=True))
    assert "reviewed yet" in light("structgen", "review", "out.jsonl", "--export", "-", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("line", "lacking"),
    [
        ("serve --port 1", "structgen serve: this command"),
        ("check --help", "structgen check: this command"),
        ("tune labels.jsonl", "structgen tune: this command"),
        ("extract in.csv --schema s.json -o out.jsonl --model m", "structgen extract: --model"),
    ],
)
def test_a_command_that_a_light_install_lacks_says_what_to_install(light, line, lacking):
    done = light("structgen", *line.split())
    assert (done.returncode, done.stderr) == (2, f"{lacking} {NEEDS_THE_WHOLE}")


@pytest.mark.parametrize("name", ["Engine", "GrammarCompiler", "GrammarError", "tune"])
def test_a_name_that_a_light_install_lacks_says_what_to_install(light, name):
    code = f"try:\n from structgen import {name}\nexcept ImportError as error:\n print(error)"
    assert light("python", "-c", code).stdout == f"structgen.{name} {NEEDS_THE_WHOLE}"


@pytest.mark.parametrize("name", ["a.pdf", "a.docx", "a.html", "a.tiff"])
def test_a_file_that_needs_a_converter_says_what_to_install(light, tmp_path, name):
    (tmp_path / name).write_text("text")
    code = f"import structgen\ntry: structgen.Document.from_file({name!r})\nexcept ValueError as error: print(error)"
    (line,) = light("python", "-c", code, cwd=tmp_path).stdout.splitlines()
    assert line.endswith('is not installed. In a clone of structgen, run: pip install "./light[files]"')


def test_a_light_install_lists_only_the_names_that_it_has(light):
    code = "import inspect, structgen; print(*dict(inspect.getmembers(structgen)))"
    assert {"Client", "Engine"} & set(light("python", "-c", code).stdout.split()) == {"Client"}
