"""What imports what, and the installed command."""

import ast
import importlib.util
import re
import runpy
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from model_support import FIXTURES

import nvfp4_gemv as nv

ROOT = Path(__file__).parent.parent
PACKAGE = Path(nv.__file__).parent
# A part may import those on the lines below its own.
LAYERS = [
    ["cli"],
    ["bench"],
    ["integrations"],
    ["checkpoint", "gpumode", "nn", "testing"],
    ["packed"],
    ["ops"],
    ["dispatch"],
    ["backends"],
    ["core"],
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_names(file):
    """In full, wherever in the file the import stands."""
    package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    crossings = {
        (file.relative_to(PACKAGE).with_suffix("").parts[0], name.split(".")[1])
        for file in PACKAGE.rglob("*.py")
        for name in imported_names(file)
        if name.startswith("nvfp4_gemv.")
    }
    assert {("cli", "integrations"), ("checkpoint", "core")} <= crossings
    layered = [(a, b) for a, b in crossings if a != b and {a, b} <= DEPTHS.keys()]
    assert [(a, b) for a, b in layered if DEPTHS[a] >= DEPTHS[b]] == []


def test_importing_the_package_loads_no_optional_one():
    optional = {"transformers", "safetensors", "huggingface_hub", "peft", "vllm"}
    code = f"import sys, nvfp4_gemv.cli; print({optional} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_checkpoints_need_no_transformers():
    code = (
        "import sys; sys.modules['transformers'] = None\n"  # importing it now fails
        "import nvfp4_gemv.checkpoint.staging, nvfp4_gemv.checkpoint.writing\n"
        "print(nvfp4_gemv.load_weights(sys.argv[1])['model.layers.0.mlp.up_proj.weight'])"
    )
    command = [sys.executable, "-c", code, FIXTURES / "llama-modelopt"]
    assert subprocess.check_output(command, text=True).startswith("NVFP4Tensor(")


@pytest.mark.parametrize(
    ("load", "package"), [(nv.load_weights, "safetensors"), (nv.load_model, "transformers")]
)
def test_a_missing_package_is_named(monkeypatch, load, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=rf"need {package}; .*\[models\]"):
        load(FIXTURES / "llama-modelopt")


def run_script():
    """As the file that pip writes does."""
    project = (ROOT / "pyproject.toml").read_text()
    target = re.search(r'^\[project\.scripts\]\nnvfp4-gemv = "(.*)"', project, re.M)[1]
    sys.exit(EntryPoint("nvfp4-gemv", target, "console_scripts").load()())


def run_module():
    runpy.run_module("nvfp4_gemv", run_name="__main__")


@pytest.mark.parametrize(
    ("run", "name"), [(run_script, "nvfp4-gemv"), (run_module, "python -m nvfp4_gemv")]
)
@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("generate --help", 0, "usage: {} generate "),
        ("nonsense", 2, "{}: error: argument command"),
        ("generate a --prompt a --top-p 2", 2, "{} generate: error: --top-p is 2.0"),
    ],
)
def test_help_and_errors_name_the_command(monkeypatch, capsys, run, name, arguments, status, text):
    monkeypatch.setattr(sys, "argv", ["/usr/bin/nvfp4-gemv", *arguments.split()])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)  # argparse 3.14 looks for -m
    with pytest.raises(SystemExit) as ending:
        run()
    assert ending.value.code == status
    assert text.format(name) in "".join(capsys.readouterr())
