"""The emulation itself: that it lowers every kernel, and that its stand-ins are right."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import toolchain
import torch
from emulation import lowering, module
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv import _native
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.cli import main
from nvfp4_gemv.testing.reference import Operands

KERNEL = """
.version 9.0
.target sm_100f
.address_size 64
.visible .entry kernel(.param .u32 address) {{
  .reg .b32 %r1;
  ld.param.u32 %r1, [address];
  {instruction}
  ret;
}}
"""


@pytest.fixture
def built():
    toolkit = toolchain.find_toolkit()
    complete = set(toolchain.DEFAULT_ARCHS) <= set(_native.ARCHITECTURES)
    if not (toolkit and toolkit.version >= (13, 0) and complete and toolchain.OBJECTS.is_dir()):
        pytest.skip("needs nvcc 13, and a whole build")


@pytest.mark.parametrize("target", module.GPUS)
def test_every_kernel_lowers_and_the_module_loads(built, target):
    environment = os.environ | {"NVFP4_GEMV_EMULATED": str(module.build(target))}
    command = [sys.executable, "-m", "nvfp4_gemv", "bench"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "bench would time an emulation" in result.stderr


def test_an_instruction_with_no_rule_is_named(built):
    def assemble(instruction):
        ptx = KERNEL.format(instruction=instruction)
        return module.assemble(lowering.lower(ptx, module.stand_ins()))

    assert assemble("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;").stat().st_size > 0
    with pytest.raises(RuntimeError, match=r"tcgen05\.shift"):
        assemble("tcgen05.shift.cta_group::1.down [%r1];")


def test_nothing_is_timed(monkeypatch, capsys):
    monkeypatch.setattr(_native, "EMULATED", "a folder")
    with pytest.raises(ValueError, match="autotune would time an emulation"), nv.autotune():
        pass
    assert main(["bench"]) == 2
    assert "bench would time an emulation" in capsys.readouterr().err


def test_a_folder_with_no_module_is_an_error(tmp_path):
    environment = os.environ | {"NVFP4_GEMV_EMULATED": str(tmp_path)}
    command = [sys.executable, "-c", "import nvfp4_gemv"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"NVFP4_GEMV_EMULATED is {tmp_path}, which holds no module" in result.stderr


@pytest.fixture
def emulated():
    if not _native.EMULATED:
        pytest.skip("not in emulation")
    return Path(_native.EMULATED)


@pytest.fixture
def probes(emulated):
    if emulated.name != "120f":
        pytest.skip("the probes are for sm_120f")
    return ctypes.CDLL(str(emulated / "probes.so"))


def pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


@pytest.mark.gpu
def test_the_module_reports_its_target(emulated):
    major, minor, shared_bytes = module.GPUS[emulated.name]
    assert target_of(torch.device("cuda")).capability == (major, minor)
    assert _native.describe_gpu(0).shared_bytes == shared_bytes


@pytest.mark.gpu
def test_a_launch_over_the_limit_fails(probes):
    assert probes.launch_with_shared_memory(101_376) == 0
    assert probes.launch_with_shared_memory(101_377) != 0


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(128, 128, 128), (300, 136, 1088)])
def test_cutlass_own_sm120_gemm_comes_out_right(probes, m, n, k):
    plain = Operands.random(m, k, 1, "cuda", n=n)
    operands, out = plain.blocked(), torch.full((m, n), torch.nan, device="cuda").half()
    assert probes.sm120_gemm(*pointers(*operands, out), m, n, k, ctypes.c_float(2.0**-15)) == 0
    assert_accurate(out, plain.expected(2.0**-15))


@pytest.mark.gpu
def test_rounding_to_e2m1_gives_the_quantisers_codes(probes):
    # Every tie, and its neighbours. A 6 in each block makes its scale 1.
    ties = torch.arange(-24, 24).view(-1, 3) / 4 + 0.25
    rows = [ties, ties.nextafter(ties + 1).clamp(max=6), ties.nextafter(ties - 1)]
    x = torch.cat([*rows, torch.full((16, 7), 6.0)], dim=1)
    values, codes = x.cuda(), torch.zeros(16, 8, dtype=torch.uint8, device="cuda")
    assert probes.round_to_e2m1(*pointers(values, codes), codes.numel()) == 0
    assert torch.equal(codes.cpu(), nv.quantize(x, 1.0).data)
