"""Builds libgpuloss, and the binding gpuloss._C that links it. pyproject.toml has the rest."""

import hashlib
import os
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from buildsys import core

BINDING = sorted(str(file) for file in Path("csrc/torch").glob("*.cpp"))
# Not build_temp, which an editable install throws away each time.
OBJECTS = Path("build").resolve()


def visible_architectures() -> list[str]:
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return ["{}.{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus]


def has_open_bounds() -> bool:
    """Releases of torch differ in whether a clamp has a slope exactly at its bound."""
    import torch

    bound = torch.zeros((), requires_grad=True)
    return not torch.autograd.grad(bound.clamp_min(0), bound)[0].item()


def digest_of_sources() -> str:
    files = sorted([*Path("csrc").rglob("*.*"), *Path("gpuloss").rglob("*.py")])
    sources = (file.read_bytes() for file in files if file.name != "_build_record.py")
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def torch_extension(open_bounds: bool) -> Extension:
    from torch.utils.cpp_extension import CppExtension

    # CUDAExtension refuses a CPU build of torch. The library holds its own CUDA runtime, so this
    # one fits any build of torch. An old-style path comes before LD_LIBRARY_PATH, which may lead to
    # another libgpuloss.
    extension: Extension = CppExtension(
        "gpuloss._C",
        BINDING,
        include_dirs=[str(core.ROOT / "csrc/include")],
        define_macros=[("TORCH_HAS_OPEN_BOUNDS", str(int(open_bounds)))],
        extra_compile_args=["-O2", "-g0", "-fvisibility=hidden"],
        extra_link_args=["-Wl,--disable-new-dtags,-rpath,$ORIGIN"],
    )
    return extension


def library_in_background(cuda: core.Cuda | None) -> Future[Path]:
    """The binding's few, slow files compile meanwhile, unless the user has limited the jobs."""
    pool = ThreadPoolExecutor(1)
    library = pool.submit(core.build_library, cuda)
    pool.shutdown(wait="MAX_JOBS" in os.environ)
    return library


def binding_command(library: Future[Path]) -> Any:
    from torch.utils.cpp_extension import BuildExtension

    class Binding(BuildExtension):
        def build_extension(self, extension: Extension) -> None:
            link = self.compiler.link_shared_object

            def link_with_library(objects: list[str], *arguments: Any, **keywords: Any) -> None:
                link([*objects, str(library.result())], *arguments, **keywords)

            self.compiler.link_shared_object = link_with_library
            super().build_extension(extension)

    return Binding


class Build(build_ext):
    """Imports torch only once it runs: pip asks for the metadata before torch may be there."""

    def run(self) -> None:
        import torch

        cuda = core.find_cuda(visible_architectures())
        if cuda is None:
            print("gpuloss: no nvcc was found, so this build has the host code alone.")
        open_bounds, library = has_open_bounds(), library_in_background(cuda)
        self.distribution.ext_modules = [torch_extension(open_bounds)]
        binding = binding_command(library)(self.distribution)
        binding.build_lib = self.build_lib
        # Objects that were compiled against another torch must not be reused.
        binding.build_temp = str(OBJECTS / f"binding-{torch.__version__}")
        binding.inplace = self.inplace
        binding.force = True
        binding.ensure_finalized()
        binding.run()

        self.write_package_files(
            library.result(),
            TORCH_VERSION=str(torch.__version__),
            CUDA_VERSION=cuda.version if cuda else None,
            ARCHITECTURES=cuda.architectures if cuda else (),
            OPEN_BOUNDS=open_bounds,
            DIGEST=digest_of_sources(),
        )

    def write_package_files(self, library: Path, **record: Any) -> None:
        package = Path(self.get_ext_fullpath("gpuloss._C")).parent
        lines = [f"{name} = {value!r}\n" for name, value in record.items()]
        (package / "_build_record.py").write_text("".join(lines))
        (package / library.name).unlink(missing_ok=True)  # a running program may have it mapped
        shutil.copy(library, package)
        shutil.copytree(core.ROOT / "csrc/include", package / "include", dirs_exist_ok=True)


setup(ext_modules=[Extension("gpuloss._C", BINDING)], cmdclass={"build_ext": Build})
