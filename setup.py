"""Hands the build of `gmmhm_fast._C` to CMakeLists.txt. CMAKE_ARGS adds options, as in -DGMMHM_CUDA=OFF."""

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import cmake
import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # CMake remembers options, so each set of them has a build tree of its own.
        tree = Path(self.build_temp, f"{zlib.crc32(repr([sys.executable, options]).encode()):08x}")
        program = Path(cmake.CMAKE_BIN_DIR, "cmake")
        settings = [
            "-GNinja",
            f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR, 'ninja')}",
            f"-DCMAKE_BUILD_TYPE={'Debug' if self.debug else 'Release'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        for arguments in (["-S", Path(__file__).parent, "-B", tree, *settings, *options], ["--build", tree]):
            if subprocess.run([program, *arguments]).returncode:
                raise CompileError(
                    "the kernels did not build: see above. They need a C++17 compiler and Python's headers. "
                    "If it is nvcc that failed, install again with CMAKE_ARGS=-DGMMHM_CUDA=OFF"
                )
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(tree / target.name, target)

    def copy_file(self, infile: Any, outfile: Any, *_: Any, **__: Any) -> tuple[Any, bool]:
        """Replace the module in one step, since a running process may have it loaded or be about to."""
        os.replace(shutil.copy(infile, f"{outfile}.{os.getpid()}"), outfile)
        return outfile, True


setup(ext_modules=[Extension("gmmhm_fast._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
