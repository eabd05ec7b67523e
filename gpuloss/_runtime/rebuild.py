"""Messages for a build that does not fit this torch or this GPU, each with its remedy."""

import importlib.metadata
import json
import shlex
import sys
from urllib.parse import unquote, urlparse

import torch


def _source_arguments() -> str:
    """What the package was installed from, as far as that can be built again."""
    for distribution in importlib.metadata.distributions(name="gpuloss"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        url = origin.get("url", "")
        if "vcs_info" in origin:
            return shlex.quote("{vcs}+{url}@{commit_id}".format(url=url, **origin["vcs_info"]))
        if url and not url.endswith(".whl"):
            source = unquote(urlparse(url).path) if url.startswith("file:") else url
            editable = origin.get("dir_info", {}).get("editable")
            return ("-e " if editable else "") + shlex.quote(source)
    return "<the folder, sdist or git URL of gpuloss>"


def _installer(variables: str) -> str:
    python = shlex.quote(sys.executable)
    distributions = importlib.metadata.distributions(name="gpuloss")
    if not any((found.read_text("INSTALLER") or "").strip() == "uv" for found in distributions):
        return f"{variables}{python} -m pip install --force-reinstall --no-deps --no-cache-dir"
    # uv's environments have no pip.
    return f"{variables}uv pip install --python {python} --reinstall --no-deps --no-cache"


def with_command(problem: str, variables: str = "") -> str:
    return f"{problem} Rebuild it with:\n\n    {_installer(variables)} {_source_arguments()}\n"


def for_this_gpu(cause: str) -> str:
    from gpuloss import _build_record as build

    architecture = "{}.{}".format(*torch.cuda.get_device_capability())
    return with_command(
        f"gpuloss was built with CUDA {build.CUDA_VERSION} for {', '.join(build.ARCHITECTURES)}, "
        f"which this {torch.cuda.get_device_name()} ({architecture}) cannot run ({cause}).",
        f"TORCH_CUDA_ARCH_LIST={architecture} ",
    )


def for_missing_kernels() -> str:
    return with_command(
        "gpuloss has no CUDA kernels, since it was built for a torch without CUDA, or with "
        "GPULOSS_HOST_ONLY set."
    )
