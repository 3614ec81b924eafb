"""What the built module holds, read from its SASS and its symbols."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import toolchain
import torch

from nvfp4_gemv import _native

TOOLKIT = toolchain.find_toolkit()
pytestmark = [
    pytest.mark.skipif(not _native.ARCHITECTURES, reason="built without CUDA"),
    pytest.mark.skipif(bool(_native.EMULATED), reason="an emulated module has only Hopper's code"),
]


def run_tool(name, *arguments):
    # The compiler's own come first: CUDA 13's cuobjdump cannot read nvcc 12.1's code for sm_90a.
    homes = [TOOLKIT.home] if TOOLKIT else []
    homes += [Path(entry, "nvidia/cu13") for entry in sys.path]
    folders = [str(home / "bin") for home in homes]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    tool = shutil.which(name, path=path)
    assert tool, f"{name} is missing: install the test extra"
    environment = os.environ | {"PATH": path}
    command = [tool, *arguments, _native.CUDA_LIBRARY]
    return subprocess.check_output(command, text=True, env=environment)


@functools.cache
def sass(arch):
    """Each kernel's code, by its mangled name."""
    if arch not in _native.ARCHITECTURES:
        pytest.skip(f"built without sm_{arch}")
    listing = run_tool("cuobjdump", "--dump-sass", f"--gpu-architecture=sm_{arch}")
    parts = re.split(r"Function : (\S+)", listing)[1:]
    assert parts
    return dict(zip(parts[::2], parts[1::2], strict=True))


def kernels_named(arch, part):
    found = [code for name, code in sass(arch).items() if part in name]
    assert found
    return found


@pytest.mark.sm100_build
@pytest.mark.parametrize("output", ["6half_t", "10bfloat16_t"])
@pytest.mark.parametrize("grouped", [False, True])
def test_cutlass_kernels_hold_the_block_scaled_mma(output, grouped):
    kernels = [
        code
        for name, code in sass("100f").items()
        if "device_kernel" in name and output in name and ("GroupProblemShape" in name) == grouped
        if "nvfp4" not in name
    ]
    found = sorted(sorted(set(re.findall(r"UTC\w*MMA[.\w]*", code))) for code in kernels)
    assert found == [["UTCOMMA.2CTA.4X"], ["UTCOMMA.4X"]]


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("100f", ["UTCOMMA.2CTA"] * 3 + ["UTCOMMA.4X"] * 2), ("120f", ["OMMA.SF"] * 2)],
)
def test_our_own_tiles_hold_the_block_scaled_mma(arch, expected):
    kernels = [code for name, code in sass(arch).items() if re.search("device_kernel.*nvfp4", name)]
    found = ({*re.findall(r"\b\w*MMA\.\w+", code)} for code in kernels)
    assert sorted(name for names in found for name in names) == expected


def test_wgmma_runs_in_the_background():
    """The assembler makes every wgmma wait if it doubts the registers, and only warns."""
    for code in kernels_named("90a", "wgmma_kernel"):
        waits = len(re.findall("[HQ]GMMA.*gsb0", code))  # for the last of a step's four
        assert len(re.findall("[HQ]GMMA", code)) == 4 * waits > 0


def test_wgmma_finds_its_descriptors_in_uniform_registers():
    """Moving each there from a lane's registers costs a twentieth of the time."""
    for code in kernels_named("90a", "wgmma_kernel"):
        moves = re.findall(r"GMMA.*\n(?:(?!.*GMMA).*\n){0,3}?.*R2UR", code)
        assert len(moves) < len(re.findall("[HQ]GMMA", code)) / 4


def test_a_pair_of_sums_moves_with_its_flag_in_one_access():
    """PTX lets the assembler split a vector, and a reader could then see a flag before its sums."""
    stream_ks = [x for name, x in sass("90a").items() if re.search("narrow_wgmma.*StreamK", name)]
    assert stream_ks
    for code in stream_ks:
        accesses = set(re.findall(r"\b(?:LD|ST)G?\.\S*STRONG\.GPU", code))
        assert accesses == {"LDG.E.128.STRONG.GPU", "STG.E.128.STRONG.GPU"}


@pytest.mark.parametrize("arch", ["100f", "120f"])
def test_blackwell_converts_e2m1_in_hardware(arch):
    for code in kernels_named(arch, "gemv_portable_kernel") + kernels_named(
        arch, "gemv_ring_kernel"
    ):
        assert "F2FP.F16.E2M1.UNPACK_B" in code
        assert "IDP.4A" not in code


@pytest.mark.parametrize("arch", ["100f", "120f"])
@pytest.mark.parametrize("kernel", ["linear_ring_kernel", "linear_portable_kernel"])
def test_blackwells_linear_converts_only_for_float16(arch, kernel):
    converts = {
        ("FloatTypeE0" in name, "F2FP.F16.E2M1.UNPACK_B" in code)
        for name, code in sass(arch).items()
        if kernel in name
    }
    assert converts == {(True, True), (False, False)}


@pytest.mark.parametrize("arch", ["100f", "120f"])
def test_blackwell_quantises_tokens_in_hardware(arch):
    assert all(
        "SATFINITE.E2M1.F32" in code for code in kernels_named(arch, "quantize_tokens_kernel")
    )


def arrivals_that_wait_for_loads(code, words):
    """How many have an address that is made from a wide load of shared memory."""
    loaded, count = set(), 0
    for name, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\S*) ([^;]*);", code):
        registers = re.findall(r"\bR\d+", operands)
        if name.startswith("SYNCS.ARRIVE"):
            count += not loaded.isdisjoint(registers)
        elif name == f"LDS.{32 * words}":
            loaded |= {f"R{int(registers[0][1:]) + word}" for word in range(words)}
        elif re.match(r"R\d", operands):
            is_derived = not loaded.isdisjoint(registers[1:])
            (loaded.add if is_derived else loaded.discard)(registers[0])
    return count


@pytest.mark.parametrize("arch", ["90a", "100f", "120f"])
def test_the_ring_uses_tma_and_frees_a_slot_only_once_it_is_read(arch):
    skewed = kernels_named(arch, "SkewedRows")
    for code in kernels_named(arch, "ring_kernel"):
        copy, words = ("UBLKCP", 2) if code in skewed else ("UTMALDG", 4)
        assert copy in code and "SR_TID.Y" in code
        assert arrivals_that_wait_for_loads(code, words) >= 4  # a panel's stages


@pytest.mark.parametrize("arch", ["90a", "100f", "120f"])
def test_kernels_that_start_early_wait_and_have_no_movable_loads(arch):
    for name, code in sass(arch).items():
        # Only these are launched without overlap, and the next test holds them to it.
        if not re.search("cutlass13device_kernel|fill_group_arrays|pure_read", name):
            assert "ACQBULK" in code, name
            assert not re.search(r"LDG\S*CONSTANT", code), name


@pytest.mark.parametrize("arch", ["90a", "100f", "120f"])
def test_no_kernel_lets_the_next_start_unless_it_has_waited_itself(arch):
    """Or the next could run beside one that is further ahead. CUTLASS's are held to this too."""
    releasing = {name: code for name, code in sass(arch).items() if "PREEXIT" in code}
    assert releasing
    assert [name for name, code in releasing.items() if "ACQBULK" not in code] == []


def test_only_launch_dependent_asks_for_overlap():
    """So a kernel that does not wait, such as CUTLASS's, never starts early."""
    sources = [path for path in (toolchain.ROOT / "csrc").rglob("*") if path.is_file()]
    asking = [x.name for x in sources if re.search("Programmatic[SE]|with_pdl", x.read_text())]
    assert asking == ["launch.cuh"]


@pytest.mark.parametrize("arch", ["90a", "100f", "120f"])
def test_descriptors_are_in_aligned_pairs_of_registers(arch):
    """ptxas has put a cache hint's in an odd one, which is an illegal instruction."""
    registers = {
        int(x) for code in sass(arch).values() for x in re.findall(r"\bdesc\[UR(\d+)", code)
    }
    assert {register % 2 for register in registers} == {0}


@pytest.mark.parametrize("arch", ["80", "90a", "100f", "120f"])
def test_moe_with_few_tokens_does_not_spill(arch):
    roomy = [code for name, code in sass(arch).items() if re.search("_products_kernel.*Li2E", name)]
    assert len(roomy) == 6 and not any("STL" in code for code in roomy)


def test_ampere_has_the_portable_kernel():
    assert all("IDP.4A" in code for code in kernels_named("80", "gemv_portable_kernel"))


def test_needs_only_the_stable_abi_and_no_driver():
    undefined = run_tool("nm", "--dynamic", "--undefined-only", "--demangle")
    assert "aoti_torch_" in undefined
    assert not re.findall(r"\b(?:at|c10|torch)::.*", undefined)
    assert not re.findall(r" _?Py.*", undefined)  # the wheel's tag admits every Python
    needed = re.findall(r"NEEDED.*\[(.*)\]", run_tool("readelf", "--dynamic"))
    assert [name for name in needed if re.search("torch|c10|cuda", name)] == ["libtorch_cpu.so"]


@pytest.mark.parametrize("compiled", [False, True])
def test_setting_launch_overlap_returns_the_previous_setting(compiled):
    def toggle(x):
        return _native.set_launch_overlap(False), x + 1, _native.set_launch_overlap(True)

    run = torch.compile(toggle, backend="aot_eager") if compiled else toggle
    assert [run(torch.ones(1))[::2] for _ in range(2)] == [(True, False)] * 2
