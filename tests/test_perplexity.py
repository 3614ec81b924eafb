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
    codes = torch.full((3, 16), 0x77, dtype=torch.uint8)  # every value is 6
    scales = torch.tensor([[1.125, 1.0], [448.0, 2.0**-9], [0.0, 0.0]]).to(torch.float8_e4m3fn)
    weight = nv.NVFP4Tensor(codes, scales, torch.tensor(0.5))
    x = torch.zeros(3, 32, dtype=torch.bfloat16)
    x[0, 0], x[0, 16], x[1, 16] = 7.0, 1.0625, 3.5
    # 1.0625 is 68 steps of 7/448, and rounds to 64. In the rows, 6.75 rounds to 7, 2688 to 2560,
    # and 6/512 to the smallest subnormal, which is 1/64 beside 2560.
    sums = [[7 * 7 + 1 * 6, 7 * 2560 + 1 / 64, 0], [3.5 * 6, 3.5 / 64, 0], [0, 0, 0]]
    expected = 0.5 * torch.tensor(sums)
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
