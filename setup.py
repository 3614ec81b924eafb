"""Builds the CPU library and the CUDA extension. docs/building.md lists the settings."""

from __future__ import annotations

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "scripts"))
import toolchain  # noqa: E402

# The stable ABI as of torch 2.11, the first with the FP4 dtype: one binary serves every later one.
TORCH_TARGET = "-DTORCH_TARGET_VERSION=0x020B000000000000"
COMMON_FLAGS = ["-O3", "-std=c++17", "-DNDEBUG"]
MEMORY_PER_JOB = dict.fromkeys(toolchain.CUTLASS_FOLDERS, 5.5e9)
# Quantising has to round as torch does, so only the fused operations that are written out may be.
CPU_FLAGS = ["-g0", "-fvisibility=hidden", "-ffp-contract=off", TORCH_TARGET]


class WheelForAnyPython(bdist_wheel):
    """The libraries only register operators with torch, and use nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class BuildWithCpuLibrary(build_ext):
    """Gives each source of the CPU library the flags of its instruction set."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, ext: Extension) -> None:
        import torch

        home, sources = Path(torch.__file__).parent, toolchain.cpu_sources(platform.machine())

        def compile_source(path: Path) -> str:
            if toolchain.is_stale(path, "cpu"):
                self.compiler.compile(
                    [str(path.relative_to(ROOT))],
                    output_dir=str(toolchain.OBJECTS / "cpu"),
                    include_dirs=[str(ROOT / "csrc"), str(home / "include")],
                    extra_postargs=[*COMMON_FLAGS, *CPU_FLAGS, *sources[path]],
                )
            return str(toolchain.object_of(path, "cpu"))

        with ThreadPoolExecutor(toolchain.affordable_jobs(1e9)) as pool:
            objects = list(pool.map(compile_source, sources))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["torch_cpu"],
            library_dirs=[str(home / "lib")],
            extra_postargs=["-s"],
            target_lang="c++",
        )


def cuda_extension(toolkit: toolchain.Toolkit, archs: list[str]) -> tuple[Extension, type]:
    """With the command that builds it, and the CPU library too."""
    from torch.utils import cpp_extension

    # A CPU-only torch leaves this unset, and is all that the build needs.
    cpp_extension.CUDA_HOME = str(toolkit.home)
    folder_archs = {
        folder: built
        for folder, supported in toolchain.FOLDER_ARCHS.items()
        if (built := [arch for arch in archs if arch in supported])
    }

    class BuildByFolder(cpp_extension.BuildExtension, BuildWithCpuLibrary):
        """Compiles each folder of csrc with its own targets, then links them into one library."""

        extensions: list[Extension]

        def build_extensions(self) -> None:
            # The CPU's goes first, since torch then changes how the compiler is called.
            library, extension = self.extensions
            BuildWithCpuLibrary.build_extension(self, library)
            self.extensions = [extension]
            # The runtime is linked statically, so nvcc need not match torch's CUDA version.
            with mock.patch.object(cpp_extension, "_check_cuda_version", create=True):
                super().build_extensions()
            self.extensions = [library, extension]

        def compile_group(
            self, name: str, sources: list[Path], includes: list[str], flags: list[str]
        ) -> list[str]:
            flags = [*COMMON_FLAGS, *flags]
            jobs = toolchain.affordable_jobs(MEMORY_PER_JOB.get(name, 1.5e9))
            # pip's own folder is new each time, which would rebuild everything.
            folder = toolchain.OBJECTS / name
            kept = folder / "ptx"
            kept.mkdir(parents=True, exist_ok=True)
            # Not every torch tracks nvcc's headers, but ninja makes again what is missing.
            for source in sources:
                if toolchain.is_stale(source, name):
                    toolchain.object_of(source, name).unlink(missing_ok=True)
            keep = ["--keep", f"--keep-dir={kept}"]
            with mock.patch.dict(os.environ, MAX_JOBS=str(jobs)):
                objects: list[str] = self.compiler.compile(
                    [str(path.relative_to(ROOT)) for path in sources],
                    output_dir=str(folder),
                    include_dirs=[str(ROOT / "csrc"), *includes],
                    extra_postargs={
                        "cxx": [*flags, "-g0", "-fvisibility=hidden"],
                        "nvcc": [*flags, *keep, "-Xcompiler=-fvisibility=hidden"],
                    },
                    depends=[str(path) for path in toolchain.included_headers(sources)],
                )
            # tests/emulation starts from the PTX.
            for path in kept.iterdir():
                if path.suffix != ".ptx":
                    path.unlink()
            return objects

        def build_extension(self, ext: Extension) -> None:
            # Python's headers are not used, and naming them would rebuild all for each Python.
            self.compiler.include_dirs = []
            objects = []
            for folder, built in folder_archs.items():
                includes = (
                    [str(toolchain.find_cutlass())] if folder in toolchain.CUTLASS_FOLDERS else []
                )
                gencodes = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in built]
                objects += self.compile_group(
                    folder, toolchain.sources_in(folder), includes, gencodes
                )

            defines = [f"-DNVFP4_WITH_{folder.upper()}" for folder in folder_archs]
            defines += [f"-DNVFP4_ARCHITECTURES={'+'.join(archs)}", TORCH_TARGET]
            objects += self.compile_group(
                "api", toolchain.sources_in("api"), ext.include_dirs, defines
            )
            self.compiler.link_shared_object(
                objects,
                self.get_ext_fullpath(ext.name),
                libraries=["torch_cpu", "cudart_static", "dl", "rt", "pthread"],
                library_dirs=ext.library_dirs,
                extra_postargs=["-s", "-Wl,--exclude-libs,ALL"],
                target_lang="c++",
            )

    toolchain.say(f"building for {', '.join('sm_' + arch for arch in archs)}")
    sources = [p for folder in ("api", *folder_archs) for p in toolchain.sources_in(folder)]
    extension = cpp_extension.CUDAExtension(
        "nvfp4_gemv._C",
        [str(path.relative_to(ROOT)) for path in sources],
        include_dirs=list(toolkit.include_dirs),
        library_dirs=list(toolkit.library_dirs),
    )
    return extension, BuildByFolder


found = toolchain.find_toolkit()
chosen = toolchain.choose_archs(found, os.environ.get(toolchain.ARCHS_VARIABLE, ""))
# Optional, so that a machine with no C++ compiler still gets the products in plain torch.
cpu_library = Extension("nvfp4_gemv._cpu", ["csrc/cpu/operators.cpp"], optional=True)
libraries = [cpu_library]
commands: dict[str, type] = {"build_ext": BuildWithCpuLibrary, "bdist_wheel": WheelForAnyPython}
if found and chosen:
    cuda_library, commands["build_ext"] = cuda_extension(found, chosen)
    libraries.append(cuda_library)
setup(ext_modules=libraries, cmdclass=commands)
