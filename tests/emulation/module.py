"""Links an emulated module: the ordinary build's host code, with one target's PTX for Hopper."""

from __future__ import annotations

import functools
import hashlib
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import toolchain
from torch.utils.cpp_extension import TORCH_LIB_PATH

from . import lowering

HERE = Path(__file__).parent
OUTPUT = toolchain.ROOT / "build" / "emulated"
NVCC_FLAGS = ["-O3", "-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr"]
# For a kernel that the target does not have, so that its launch fails as it would there.
NO_CODE = ".version 8.0\n.target sm_80\n.address_size 64\n"


class Gpu(NamedTuple):
    major: int
    minor: int
    shared_bytes: int


# Of each target's GPUs, one with the least shared memory.
GPUS = {"80": Gpu(8, 6, 101_376), "100f": Gpu(10, 0, 232_448), "120f": Gpu(12, 0, 101_376)}


@functools.cache
def _toolkit() -> toolchain.Toolkit:
    if (toolkit := toolchain.find_toolkit()) is None or toolkit.version < (13, 0):
        raise RuntimeError("emulation needs nvcc 13.0 or later")
    return toolkit


def _run(tool: str, *arguments: object) -> None:
    own = _toolkit().home / "bin" / tool
    command = [str(part) for part in (own if own.exists() else tool, *arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{tool} failed:\n{result.stdout}{result.stderr}")


def _cache_path(suffix: str, *inputs: bytes) -> Path:
    digest = hashlib.sha256(b"".join((str(_toolkit().version).encode(), *inputs))).hexdigest()
    (OUTPUT / "cache").mkdir(parents=True, exist_ok=True)
    return OUTPUT / "cache" / f"{digest[:24]}{suffix}"


@functools.cache
def stand_ins() -> list[str]:
    """The PTX of each file of instructions."""
    with tempfile.TemporaryDirectory() as work:
        for source in HERE.glob("instructions/*.cu"):
            flags = ["-arch=sm_90", "-rdc=true", "-ptx", "-odir", work]
            _run("nvcc", *NVCC_FLAGS, *flags, source)
        return [path.read_text() for path in sorted(Path(work).iterdir())]


def assemble(ptx: str, arch: str = "90a") -> Path:
    """A fat binary. The error names any instruction that Hopper lacks."""
    fatbin = _cache_path(".fatbin", ptx.encode())
    if not fatbin.exists():
        with tempfile.TemporaryDirectory(dir=fatbin.parent) as work:
            source, cubin, packed = (Path(work, name) for name in ("lowered.ptx", "cubin", "fat"))
            source.write_text(ptx)
            _run("ptxas", f"-arch=sm_{arch}", source, "-o", cubin)
            _run(
                "fatbinary",
                f"--create={packed}",
                "-64",
                f"--image3=kind=elf,sm={arch},file={cubin}",
            )
            packed.rename(fatbin)
    return fatbin


def _emulate_object(original: Path, ptx: str | None, emulated: Path) -> Path:
    fatbin = assemble(lowering.lower(ptx, stand_ins())) if ptx else assemble(NO_CODE, "80")
    options = [f"--update-section=.nv_fatbin={fatbin}"]
    if ptx and lowering.needs_stand_in_maps(ptx):
        options.append("--redefine-sym=cudaGetDriverEntryPointByVersion=stand_in_entry_point")
    _run("objcopy", *options, original, emulated)
    return emulated


def _object_of(source: Path, group: str) -> Path:
    if toolchain.is_stale(source, group):
        raise RuntimeError(f"{source} is not built, or has changed: run `scripts/run emulate`")
    return toolchain.object_of(source, group)


def _ptx_of(source: Path, group: str, target: str) -> str | None:
    if target not in toolchain.FOLDER_ARCHS[group]:
        return None
    # nvcc puts the target in the name only if there are several. Those of older builds stay.
    names = (f"{source.stem}.compute_{target}.ptx", f"{source.stem}.ptx")
    found = [path for name in names if (path := toolchain.OBJECTS / group / "ptx" / name).exists()]
    ptx = max(found, key=lambda path: path.stat().st_mtime).read_text() if found else ""
    if not re.search(rf"^\.target sm_{target}\b", ptx, re.MULTILINE):
        raise RuntimeError(f"{source} is not built for sm_{target}: run `scripts/run emulate`")
    return ptx


def _link(objects: list[Path], gpu: Gpu, library: Path) -> None:
    toolkit = _toolkit()
    _run(
        "c++",
        *("-shared", "-fPIC", "-O2", "-std=c++17", "-s", "-o", library),
        *(f"-D{name.upper()}={value}" for name, value in gpu._asdict().items()),
        *(f"-I{folder}" for folder in toolkit.include_dirs),
        HERE / "runtime.cpp",
        *objects,
        *(
            f"-L{folder}"
            for folder in (*toolkit.library_dirs, toolkit.home / "lib", TORCH_LIB_PATH)
        ),
        *("-ltorch_cpu", "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"),
        *(f"-Wl,--wrap={name}" for name in ("cudaDeviceGetAttribute", "cudaFuncSetAttribute")),
    )


def _probes(work: Path) -> Path:
    source = HERE / "probes.cu"
    inputs = (source, *toolchain.included_headers([source]))
    original = _cache_path(".o", *(path.read_bytes() for path in inputs))
    ptx = original.with_suffix(".ptx")
    if not ptx.exists():
        _run(
            "nvcc",
            *(*NVCC_FLAGS, "-gencode=arch=compute_120f,code=compute_120f", "-Xcompiler=-fPIC"),
            *(f"-I{toolchain.ROOT / 'csrc'}", f"-I{toolchain.find_cutlass()}"),
            *("--keep", f"--keep-dir={work}", "-c", source, "-o", original),
        )
        ptx.write_text((work / "probes.ptx").read_text())
    return _emulate_object(original, ptx.read_text(), work / "probes.o")


def build(target: str) -> Path:
    """Returns the folder for NVFP4_GEMV_EMULATED."""
    folder = OUTPUT / target
    folder.mkdir(parents=True, exist_ok=True)
    host = [_object_of(x, "api") for x in toolchain.sources_in("api")]
    sources = [(x, group) for group in toolchain.FOLDER_ARCHS for x in toolchain.sources_in(group)]
    stand_ins()
    with (
        tempfile.TemporaryDirectory() as name,
        ThreadPoolExecutor(toolchain.affordable_jobs(2e9)) as pool,
    ):
        work = Path(name)

        def emulate(job: tuple[Path, str]) -> Path:
            source, group = job
            emulated = work / f"{group}-{source.stem}.o"
            try:
                return _emulate_object(
                    _object_of(source, group), _ptx_of(source, group, target), emulated
                )
            except RuntimeError as error:
                raise RuntimeError(f"{group}/{source.name}: {error}") from None

        probes = pool.submit(_probes, work) if target == "120f" else None
        _link([*host, *pool.map(emulate, sources)], GPUS[target], folder / "_C.so")
        if probes:
            _link([probes.result()], GPUS[target], folder / "probes.so")
    return folder
