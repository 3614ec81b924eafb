"""What imports what, and the installed command."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from model_support import FIXTURES

import nvfp4_gemv as nv

PACKAGE = Path(nv.__file__).parent
# A part may import those on the lines below its own.
LAYERS = [
    ["cli"],
    ["bench"],
    ["models"],
    ["integrations"],
    ["gpumode", "nn", "testing"],
    ["checkpoint", "ops"],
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
    optional = {"transformers", "safetensors", "huggingface_hub"}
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
