"""What setup.py needs to know of the machine: nvcc, CUTLASS, and the architectures to build."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OBJECTS = ROOT / "build" / "objects"
ARCHS_VARIABLE = "NVFP4_GEMV_ARCHS"

# The one list of targets, which CMake and the package read too. Groups need nvcc 12.1's larger
# kernel parameters.
TARGETS = json.loads((ROOT / "nvfp4_gemv/targets.json").read_bytes())
FIRST_NVCC = {arch: tuple(map(int, x["first_nvcc"].split("."))) for arch, x in TARGETS.items()}
DEFAULT_ARCHS = tuple(arch for arch, target in TARGETS.items() if target["default"])
# The targets that each folder of kernels is compiled for.
FOLDER_ARCHS = {
    folder: tuple(arch for arch in TARGETS if folder in TARGETS[arch]["folders"])
    for target in TARGETS.values()
    for folder in target["folders"]
}

# The sources in csrc/cpu that only one kind of processor takes, with their flags.
_AVX512 = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
CPU_SOURCES: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx2": ["-mavx2", "-mfma", "-mf16c"],
        "avx512": _AVX512,
        "avx512_bf16": [*_AVX512, "-mavx512bf16", "-mavx512vnni"],
    },
    "aarch64": {"neon": []},
}

CUTLASS_FOLDERS = ("sm100", "sm120")


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: tuple[int, int]
    # Those that nvcc itself uses. conda's are not directly under `home`.
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()


def say(message: str) -> None:
    print(f"nvfp4_gemv: {message}", file=sys.stderr, flush=True)


def _nvcc_candidates() -> list[Path]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [Path(home, "bin", "nvcc") for home in homes if home]
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path))
    candidates.append(Path("/usr/local/cuda/bin/nvcc"))
    # NVIDIA's own wheels.
    return candidates + [Path(entry, "nvidia/cu13/bin/nvcc") for entry in sys.path]


def find_toolkit() -> Toolkit | None:
    nvcc = next((path for path in _nvcc_candidates() if path.is_file()), None)
    if nvcc is None:
        return None

    def search(pattern: str, *arguments: str) -> re.Match[str]:
        result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=False)
        output = result.stdout + result.stderr
        if (match := re.search(pattern, output)) is None:
            raise SystemExit(f"nvfp4_gemv: {nvcc} does not work:\n{output}")
        return match

    release = search(r"release (\d+)\.(\d+)", "--version")
    # Ask nvcc where it lives: the one on PATH may be a wrapper script.
    here = search(r"#\$ _HERE_=(.*)", "--dryrun", "-E", "-x", "cu", os.devnull)

    def folders(setting: str, flag: str) -> tuple[str, ...]:
        lines = re.findall(rf"^#\$ {setting}=(.*)", here.string, re.MULTILINE)
        return tuple(word[2:] for word in shlex.split(" ".join(lines)) if word.startswith(flag))

    return Toolkit(
        Path(here[1]).parent.resolve(),
        (int(release[1]), int(release[2])),
        folders("INCLUDES", "-I"),
        folders("LIBRARIES", "-L"),
    )


def _native_archs() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    majors = {int(major) for major in re.findall(r"^(\d+)\.\d+$", output, re.MULTILINE)}
    return [arch for arch, target in TARGETS.items() if target["major"] in majors]


def requested_archs(setting: str) -> list[str]:
    """The targets that a value of NVFP4_GEMV_ARCHS names: "90a", "sm_90" and "9.0" are one."""
    names = re.split(r"[\s,;]+", setting.strip().lower())
    if names == [""]:
        return list(DEFAULT_ARCHS)
    if names == ["none"]:
        return []
    if names == ["native"]:
        return _native_archs()
    by_major = {target["major"]: arch for arch, target in TARGETS.items()}
    chosen = set()
    for name in filter(None, names):
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?\d[af]?", name)
        if match is None or int(match[1]) not in by_major:
            raise SystemExit(
                f"nvfp4_gemv: {ARCHS_VARIABLE} has {name!r}; expected some of "
                f"{', '.join(FIRST_NVCC)}, or 'native', or 'none'"
            )
        chosen.add(by_major[int(match[1])])
    return [arch for arch in FIRST_NVCC if arch in chosen]


def choose_archs(toolkit: Toolkit | None, setting: str) -> list[str]:
    """The requested targets that this nvcc can build. Says what it leaves out."""
    requested = requested_archs(setting)
    if toolkit is None:
        say("no nvcc found, so only the CPU path is installed; set CUDA_HOME to build the kernels")
        return []
    archs = []
    for arch in requested:
        if toolkit.version >= FIRST_NVCC[arch]:
            archs.append(arch)
        else:
            needed, found = ("{}.{}".format(*v) for v in (FIRST_NVCC[arch], toolkit.version))
            say(f"leaving out sm_{arch}: it needs nvcc {needed}, and this is {found}")
    if not archs:
        say("no architecture to build for, so only the CPU path is installed")
    return archs


def find_cutlass() -> Path:
    """CUTLASS's headers: the submodule's, or the identical ones of the nvidia-cutlass wheel."""
    candidates = [ROOT / "third_party/cutlass/include"]
    candidates += [Path(entry, "cutlass_library/source/include") for entry in sys.path]
    for folder in candidates:
        if (folder / "cutlass/cutlass.h").is_file():
            return folder
    raise SystemExit(
        "nvfp4_gemv: sm_100f and sm_120f need CUTLASS. Run `git submodule update --init "
        "--checkout` or `pip install nvidia-cutlass==4.2.0.0`, or leave them out of "
        f"{ARCHS_VARIABLE}."
    )


def affordable_jobs(bytes_per_job: float) -> int:
    """MAX_JOBS, or as many compilers as fit the cores and the (container's) memory."""
    if (setting := os.environ.get("MAX_JOBS", "")).isdigit():
        return max(1, int(setting))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        memory = min(memory, int(text))
    return max(1, min(len(os.sched_getaffinity(0)), int(memory // bytes_per_job)))


def sources_in(folder: str) -> list[Path]:
    sources = sorted(p for p in (ROOT / "csrc" / folder).rglob("*") if p.suffix in (".cu", ".cpp"))
    if len({source.stem for source in sources}) < len(sources):  # nvcc keeps their PTX by name
        raise SystemExit(f"nvfp4_gemv: two sources under csrc/{folder} have the same name")
    return sources


def cpu_sources(machine: str) -> dict[Path, list[str]]:
    """The CPU library's, each with its own flags."""
    own = CPU_SOURCES.get(machine, {})
    others = {name for names in CPU_SOURCES.values() for name in names} - own.keys()
    sources = [ROOT / "csrc/api/tensors.cpp", ROOT / "csrc/api/repeat.cpp", *sources_in("cpu")]
    return {path: own.get(path.stem, []) for path in sources if path.stem not in others}


def included_headers(sources: list[Path]) -> list[Path]:
    """The project's headers that `sources` reach. Every include is written relative to csrc."""
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        for name in re.findall(r'^#include "(.+)"', pending.pop().read_text(), re.MULTILINE):
            if (header := ROOT / "csrc" / name) not in found:
                found.add(header)
                pending.append(header)
    return sorted(found)


def object_of(source: Path, group: str) -> Path:
    return OBJECTS / group / source.relative_to(ROOT).with_suffix(".o")


def is_stale(source: Path, group: str) -> bool:
    """Whether its object is missing, or older than it or a header that it includes."""
    built = object_of(source, group)
    changed = max(path.stat().st_mtime for path in (source, *included_headers([source])))
    return not built.exists() or built.stat().st_mtime < changed


if __name__ == "__main__":
    if (found := find_toolkit()) is None:
        sys.exit(1)
    print(found.home)
