"""The build's choice of architectures."""

import os
import shutil
import time
from pathlib import Path

import pytest
import toolchain


def nvcc(*version):
    return toolchain.Toolkit(Path("cuda"), version)


@pytest.mark.parametrize(
    ("setting", "archs"),
    [
        ("", ["80", "90a", "100f", "120f"]),
        ("90a", ["90a"]),
        ("12.0;8.9, sm_90", ["80", "90a", "120f"]),
        ("103 110f", ["100f", "110f"]),
        ("none", []),
    ],
)
def test_the_variable_narrows_the_build(setting, archs):
    assert toolchain.choose_archs(nvcc(13, 0), setting) == archs


@pytest.mark.parametrize("setting", ["75", "hopper", "9"])
def test_an_unknown_architecture_stops_the_build(setting):
    with pytest.raises(SystemExit, match=f"NVFP4_GEMV_ARCHS has '{setting}'"):
        toolchain.choose_archs(nvcc(13, 0), setting)


def test_an_old_nvcc_builds_less_and_says_so(capsys):
    assert toolchain.choose_archs(nvcc(12, 6), "") == ["80", "90a"]
    assert "leaving out sm_100f: it needs nvcc 12.9, and this is 12.6" in capsys.readouterr().err


def test_no_nvcc_installs_the_cpu_path_and_says_so(capsys):
    assert toolchain.choose_archs(None, "") == []
    assert "only the CPU path" in capsys.readouterr().err


def test_max_jobs_overrides_what_the_memory_allows(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert toolchain.affordable_jobs(1e18) == 1
    monkeypatch.setenv("MAX_JOBS", "3")
    assert toolchain.affordable_jobs(1e18) == 3


def test_headers_and_libraries_are_where_nvcc_says(tmp_path, monkeypatch):
    """As in conda's toolkit, which has neither beside `bin`."""
    home = tmp_path / "my env"
    target = home / "targets/x86_64-linux"
    script = home / "bin/nvcc"
    script.parent.mkdir(parents=True)
    script.write_text(f"""#!/bin/sh
cat <<'END'
Cuda compilation tools, release 12.9, V12.9.86
#$ _HERE_={home}/bin
#$ INCLUDES="-I{target}/include"
#$ SYSTEM_INCLUDES="-isystem" "{target}/include/cccl"
#$ LIBRARIES=  "-L{target}/lib/stubs" "-L{target}/lib"
END
""")
    script.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert toolchain.find_toolkit() == toolchain.Toolkit(
        home, (12, 9), (f"{target}/include",), (f"{target}/lib/stubs", f"{target}/lib")
    )


def test_header_edits_reach_the_files_that_include_them():
    headers = toolchain.included_headers([toolchain.ROOT / "csrc/sm90/ring/gemv.cu"])
    names = {header.name for header in headers}
    assert {"ring.cuh", "sm80.cuh", "params.h"} <= names
    assert "kernel_types.cuh" not in names


def test_a_header_edit_rebuilds_only_the_sources_that_include_it(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "OBJECTS", tmp_path / "objects")
    monkeypatch.setattr(toolchain, "ROOT", tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "csrc", tmp_path / "csrc")
    sources = sorted((tmp_path / "csrc/sm90a").rglob("*.cu"))
    assert all(toolchain.is_stale(source, "sm90a") for source in sources)
    for built in (toolchain.object_of(source, "sm90a") for source in sources):
        built.parent.mkdir(parents=True, exist_ok=True)
        built.touch()
    later = time.time() + 60
    os.utime(tmp_path / "csrc/sm90a/narrow/kernel.cuh", (later, later))
    assert {x.parent.name for x in sources if toolchain.is_stale(x, "sm90a")} == {"narrow"}
