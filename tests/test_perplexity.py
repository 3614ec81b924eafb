"""scripts/perplexity.py, which gives the docs' figures of quality."""

import runpy
from pathlib import Path

import pytest
import torch
from model_support import FIXTURES, copy_of, word_tokenizer

import nvfp4_gemv as nv

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "scripts/perplexity.py"))
TEXT = " ".join(f"w{index * 37 % 127}" for index in range(64))


def test_the_simulation_rounds_tokens_and_rows_to_e4m3():
    codes = torch.full((3, 16), 0x66, dtype=torch.uint8)  # every value is 4
    scales = torch.tensor([[1.25, 1.0], [448.0, 2.0**-9], [0.0, 0.0]]).to(torch.float8_e4m3fn)
    weight = nv.NVFP4Tensor(codes, scales, torch.tensor(0.5))
    x = torch.zeros(3, 32, dtype=torch.bfloat16)
    x[0, 0], x[0, 16], x[1, 16] = 7.0, 1.0625, 3.5
    # 1.0625 comes nearest with 7 at 288, where it rounds to 44. The rows round to 1.5 times an e4m3
    # value: 5 to 4.875, 4 to 4.125, 1792 to 1728, and 4/512 to the smallest subnormal, 6/512.
    small = 44 * 7 / 288
    first = [7 * 4.875 + small * 4.125, 7 * 1728 + small * 6 / 512, 0]
    expected = 0.5 * torch.tensor([first, [3.5 * 4.125, 3.5 * 6 / 512, 0], [0, 0, 0]])
    result = SCRIPT["simulated_fp8_linear"](x, weight, activations="fp8")
    assert torch.equal(result, expected.bfloat16())


def test_each_format_gives_its_own_figure(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    word_tokenizer().save_pretrained(folder)
    runs = [(None, False), ("nvfp4", False), ("fp8", True)]
    lines = [SCRIPT["report"](str(folder), TEXT, kind, "cpu", simulate) for kind, simulate in runs]
    assert len({line.split(" over 63 tokens")[0] for line in lines}) == 3
    assert ["simulated" in line for line in lines] == [False, False, True]
    with pytest.raises(ValueError, match="needs --activations fp8"):
        SCRIPT["report"](str(folder), TEXT, None, "cpu", True)
    with pytest.raises(ValueError, match="covers only linear layers"):
        SCRIPT["report"](str(FIXTURES / "qwen3moe-modelopt"), TEXT, "fp8", "cpu", True)
