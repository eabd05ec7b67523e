"""Builds libgpuloss, and the binding gpuloss._C that links it. pyproject.toml has the rest."""

import shutil
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from buildsys import library, toolkit
from buildsys.library import ROOT, Library

MODULE = "csrc/torch/module.cpp"
# Not build_temp, which an editable install throws away each time.
OBJECTS = ROOT / "build"


def has_open_bounds() -> bool:
    """Releases of torch differ in whether a clamp has a slope exactly at its bound."""
    import torch

    bound = torch.zeros((), requires_grad=True)
    return not torch.autograd.grad(bound.clamp_min(0), bound)[0].item()


def digest_of_sources() -> str:
    files = {*ROOT.glob("csrc/**/*.*"), *ROOT.glob("gpuloss/**/*.py")}
    return library.digest_of(files - {ROOT / "gpuloss/_build_record.py"})


def torch_extension(open_bounds: bool) -> Extension:
    from torch.utils.cpp_extension import CppExtension

    # One unit, since torch's headers take most of each file's time.
    others = sorted(set(ROOT.glob("csrc/torch/*.cpp")) - {ROOT / MODULE})
    # CUDAExtension refuses a CPU build of torch. The library holds its own CUDA runtime, so this
    # one fits any build of torch. An old-style path comes before LD_LIBRARY_PATH, which may lead to
    # another libgpuloss.
    extension: Extension = CppExtension(
        "gpuloss._C",
        [MODULE],
        include_dirs=[str(ROOT / "csrc/include")],
        define_macros=[("TORCH_HAS_OPEN_BOUNDS", str(int(open_bounds)))],
        extra_compile_args=["-O2", "-g0", "-fvisibility=hidden", *(f"-include{x}" for x in others)],
        extra_link_args=["-Wl,--disable-new-dtags,-rpath,$ORIGIN"],
    )
    return extension


def binding_command(core: Future[Library]) -> Any:
    from torch.utils.cpp_extension import BuildExtension

    class Binding(BuildExtension):
        def build_extension(self, extension: Extension) -> None:
            link = self.compiler.link_shared_object

            def link_with_library(objects: list[str], *arguments: Any, **keywords: Any) -> None:
                link([*objects, str(core.result().path)], *arguments, **keywords)

            self.compiler.link_shared_object = link_with_library
            super().build_extension(extension)

    return Binding


class Build(build_ext):
    """Imports torch only once it runs: pip asks for the metadata before torch may be there."""

    def run(self) -> None:
        import torch

        # Each edit of an editable install would leave a library in the cache.
        core = library.start(toolkit.find_wish(), caches=not self.inplace)
        open_bounds = has_open_bounds()
        self.distribution.ext_modules = [torch_extension(open_bounds)]
        binding = binding_command(core)(self.distribution)
        binding.build_lib = self.build_lib
        # Objects that were compiled against another torch must not be reused.
        binding.build_temp = str(OBJECTS / f"binding-{torch.__version__}")
        binding.inplace = self.inplace
        binding.force = True
        binding.ensure_finalized()
        binding.run()

        self.write_package_files(
            core.result(),
            TORCH_VERSION=str(torch.__version__),
            CUDA_VERSION=core.result().cuda,
            ARCHITECTURES=core.result().architectures,
            OPEN_BOUNDS=open_bounds,
            DIGEST=digest_of_sources(),
        )

    def write_package_files(self, core: Library, **record: Any) -> None:
        package = Path(self.get_ext_fullpath("gpuloss._C")).parent
        lines = [f"{name} = {value!r}\n" for name, value in record.items()]
        (package / "_build_record.py").write_text("".join(lines))
        core.copy_to(package)
        shutil.copytree(ROOT / "csrc/include", package / "include", dirs_exist_ok=True)


setup(ext_modules=[Extension("gpuloss._C", [MODULE])], cmdclass={"build_ext": Build})
