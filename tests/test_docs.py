import re
from pathlib import Path

import pytest
import torch

import nvfp4_gemv as nv

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted(ROOT.glob("docs/*.md"))
# The other blocks of Python are signatures.
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.S))
]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        assert not anchor or anchor in anchors
