import doctest
import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint.files import locate
from nvfp4_gemv.dispatch import tuning

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted(ROOT.glob("docs/*.md"))
# The other blocks of Python are signatures.
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.S))
]
PUBLIC = [
    *(name for name in nv.__all__ if callable(getattr(nv, name))),
    "QuantizationConfig",
    *(
        f"gpumode.{name}"
        for name, function in inspect.getmembers(nv.gpumode, inspect.isfunction)
        if function.__module__ == nv.gpumode.__name__ and not name.startswith("_")
    ),
]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require_real_model():
    try:
        locate(REAL_MODEL)
    except FileNotFoundError:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded")


def docstring_example(name):
    docstring = attrgetter(name)(nv).__doc__ or ""
    return doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_with_a_result(name):
    steps = docstring_example(name).examples
    assert any(re.search(rf"\bnv\.{name}\b", step.source) for step in steps)
    assert steps[-1].want


@pytest.mark.usefixtures("restored_transformers")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.timed) if x == "autotune" else x for x in PUBLIC]
)
def test_a_docstrings_example_runs_as_typed(name, monkeypatch, tmp_path):
    example = docstring_example(name)
    if "peft" in example.docstring:
        pytest.importorskip("peft")
    if REAL_MODEL in example.docstring:
        require_real_model()
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setattr(tuning, "in_use", False)
    monkeypatch.chdir(tmp_path)
    report = []
    results = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not results.failed, "".join(report)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_gives_what_it_says(code):
    """Its tensors are finite and not all zero, and have the shapes in its comments."""
    names = {}
    exec(code, names)
    results = [x for x in names.values() if isinstance(x, torch.Tensor | nv.NVFP4Tensor)]
    assert results
    for result in results:
        values = result.dequantize() if isinstance(result, nv.NVFP4Tensor) else result.float()
        assert values.isfinite().all() and values.any()
    for name, shape in re.findall(r"^(\w+) = .*# (\[[\d, ]*\])", code, re.M):
        assert str(list(names[name].shape)) == shape


def test_the_readmes_two_products_agree():
    names = {}
    exec(EXAMPLES[0].values[0], names)
    y, z = names["y"][0].float(), names["z"].float()
    assert (y - z).norm() < 0.12 * y.norm()


def test_the_readmes_model_runs_without_the_packages_of_the_tests(tmp_path):
    require_real_model()
    (code,) = re.findall(r"```python\n(from transformers .*?)```", PAGES[0].read_text(), re.S)
    (extra,) = re.findall(r"^test = (.*)", (ROOT / "pyproject.toml").read_text(), re.M)
    hidden = [name.replace("-", "_") for name in re.findall(r'"(\w[\w-]*)', extra)]
    hiding = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    command = [sys.executable, "-c", hiding + code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        assert not anchor or anchor in anchors
