"""The docs' code runs, their links lead somewhere, and their figures come from a recorded run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from compare import ran_in_the_core

import gpuloss
from benchmarks import report
from gpuloss._runtime.loss import BY_NAME

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(report.DOCS.glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    if page.stem == "adding-a-loss" and language != "sh":
        return []  # test_tutorial.py runs those
    return [code for kind, code in FENCED.findall(page.read_text()) if kind == language]


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.stem)


def test_every_block_has_a_language_that_is_tested():
    kinds = {(page.stem, kind) for page in PAGES for kind, _ in FENCED.findall(page.read_text())}
    others = {(page, kind) for page, kind in kinds if kind not in ("python", "sh")}
    assert others == {("adding-a-loss", "c"), ("architecture", "text")}


def trained(*shape):
    return torch.randn(shape, requires_grad=True)


def language_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    head = torch.nn.Embedding(50, 16)
    return {
        **dict.fromkeys(["head", "embedding"], head),
        **dict.fromkeys(["weight", "teacher_weight"], head.weight),
        **dict.fromkeys(["next_tokens", "tokens", "target"], torch.randint(50, (6,))),
        **{name: trained(6, 16) for name in ("hidden", "teacher_hidden")},
        "model": transformers.LlamaForCausalLM(config),
        "group": dist.group.WORLD,
        "start": 0,
        "end": 50,
    }


def for_trainers():
    def train():
        assert gpuloss.integrations.trl.is_patched()

    return language_model() | {
        "tokens": torch.randint(50, (3, 8)),
        "is_response": torch.arange(8) > torch.tensor([[1], [3], [5]]),
        "old_log_probs": -4 + torch.randn(3, 7) / 3,
        "advantages": torch.randn(3),
        "trainer": SimpleNamespace(train=train),
    }


def for_losses():
    tokens, kept = torch.randint(9, (4, 9)), torch.rand(4, 9) < 0.8
    return {
        **{name: trained(4, 9, 9) for name in ("logits", "student", "teacher", "x", "y")},
        **dict.fromkeys(["target", "tokens", "labels"], tokens),
        "micro_batches": [(trained(4, 9), torch.randn(4, 9), kept)],
        "valid_steps_in_all_batches": kept.sum(),
        "scaler": torch.amp.GradScaler(kept.device.type),
        "is_response": kept[:, 1:],
        "advantages": torch.randn(4, 1),
        "steps": 4,
        "T": 2.0,
    }


def for_embeddings():
    for library in ("pytorch_metric_learning", "open_clip", "sentence_transformers"):
        pytest.importorskip(library)
    return {
        **{name: trained(8, 5) for name in ("embeddings", "images", "texts")},
        **dict.fromkeys(["labels", "bank_labels"], torch.arange(8) % 3),
        "bank": torch.randn(8, 5),
        "log_scale": trained(),
        "model": torch.nn.Linear(5, 4),
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    }


def for_ppo_and_counts():
    names = "log_probs old_log_probs advantages values returns old_values log_mean"
    tensors = {name: trained(4, 9) for name in names.split()}
    return {**tensors, "valid": torch.rand(4, 9) < 0.8, "counts": torch.ones(4, 9), "genes": 9}


def for_dense_prediction():
    for library in ("monai", "segmentation_models_pytorch"):
        pytest.importorskip(library)
    return {
        "scores": trained(2, 30, 5),
        "labels": torch.randint(-1, 6, (2, 30)),
        "positives": torch.tensor(9),
        "logits": trained(2, 4, 8, 8),
        "target": torch.randint(4, (2, 8, 8)).byte(),
        "boxes": torch.rand(9, 4, requires_grad=True),
        "matched": torch.rand(9, 4),
        "quality": torch.rand(9),
    }


def for_sequences():
    return {
        **{name: trained(2, 9, 5) for name in ("frames", "encoded")},
        "predicted": trained(2, 4, 5),
        "joint": torch.nn.Linear(5, 6),
        "targets": torch.randint(1, 5, (2, 3)),
        "frame_counts": torch.tensor([9, 7]),
        "target_lengths": [3, 2],
    }


def for_compatibility():
    def train():
        assert ran_in_the_core(torch.nn.functional.mse_loss(trained(2), trained(2)))

    return {"trainer": SimpleNamespace(train=train)}


# What each page's code takes as given.
GIVEN = {
    "README": language_model,
    "language-models": language_model,
    "trainers": for_trainers,
    "losses": for_losses,
    "embeddings": for_embeddings,
    "ppo-and-counts": for_ppo_and_counts,
    "dense-prediction": for_dense_prediction,
    "sequences": for_sequences,
    "compatibility": for_compatibility,
    "troubleshooting": for_losses,
}


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    gpuloss.unpatch()


@pages_with("python")
@pytest.mark.usefixtures("one_rank")
def test_python_blocks(page, device):
    with device:
        names = {"torch": torch, "gpuloss": gpuloss, **GIVEN[page.stem]()}
    for code in blocks(page, "python"):
        exec(code.replace('"cuda"', repr(device.type)), names)
        loss = names.pop("loss", None)
        assert loss is None or (loss.isfinite() and loss.requires_grad)


def test_the_rl_recipe_is_the_plain_formula(device):
    with device:
        names = {"gpuloss": gpuloss, **for_trainers()}
    exec(blocks(report.DOCS / "trainers.md", "python")[-1], names)
    model, tokens, mask = names["model"], names["tokens"], names["mask"]
    log_p = (model(input_ids=tokens).logits[:, :-1] / 0.8).log_softmax(-1)
    ratio = (log_p.gather(-1, tokens[:, 1:, None])[..., 0] - names["old_log_probs"]).exp()
    gains = [x * names["advantages"][:, None] for x in (ratio, ratio.clamp(0.8, 1.28))]
    loss, entropy = -torch.minimum(*gains)[mask].mean(), -(log_p.exp() * log_p).sum(-1)[mask].mean()
    got, want = (torch.autograd.grad(x, list(model.parameters())) for x in (names["loss"], loss))
    torch.testing.assert_close([names["loss"], names["entropy"], got], [loss, entropy, want])


def shell(command, folder=ROOT):
    """Without a GPU or nvcc, which would make it take minutes."""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "CUDA_HOME": "/nowhere", "MAKEFLAGS": ""}
    return subprocess.run(
        ["sh", "-ec", command],
        cwd=folder,
        env=os.environ | hidden,
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_c_librarys_commands(tmp_path):
    for folder in ("buildsys", "csrc", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "Makefile", tmp_path)
    (code,) = blocks(report.DOCS / "c-library.md", "sh")
    result = shell(code, tmp_path)
    assert "host: loss 1.1698" in result.stdout, result.stderr


def commands():
    pages = [page for page in PAGES if page.stem != "c-library"]
    lines = (line for page in pages for code in blocks(page, "sh") for line in code.splitlines())
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]


@pytest.mark.parametrize("command", commands())
def test_commands(command):
    """Each goes as far as it can without running this suite again, or a benchmark."""
    if command.startswith("make "):
        assert shell(f"{command} --dry-run").returncode == 0
    elif command.startswith("pip "):
        assert command == "pip install ."  # which test_install.py runs
    elif "benchmarks.report" in command:
        assert shell(f"{sys.executable} -m benchmarks.report --help").returncode == 0
    else:
        result = shell(command.replace(".venv/bin/python", sys.executable))
        assert result.stderr.endswith("The benchmarks need a CUDA GPU.\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    text = FENCED.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles]


@pytest.mark.parametrize("loss", BY_NAME.values(), ids=BY_NAME)
def test_the_c_librarys_table_follows_the_descriptor(loss):
    engine = ("pointwise", "rowwise", "strips", "overlaps", "lattice")[loss.engine]
    inputs = (name + "?" * (i >= loss.input_count) for i, name in enumerate(loss.input_names))
    parameters = (f"{p.name} ({p.range})" if p.range else p.name for p in loss.parameters)
    row = f"| `{loss.name}` | {engine} | {', '.join(inputs)} | {'; '.join(parameters)} |"
    assert row in (report.DOCS / "c-library.md").read_text().splitlines()


def test_every_loss_is_listed():
    page = report.DOCS / "losses.md"
    names = [*gpuloss.functional.__all__, *(name for name in gpuloss.__all__ if "Loss" in name)]
    assert [name for name in names if f"`{name}`" not in page.read_text()] == []


@pytest.mark.parametrize(
    "page", [report.README, report.DOCS / "benchmarks.md"], ids=["README", "docs"]
)
def test_benchmark_tables_match_recorded_runs(page):
    assert "<!-- slower steps -->" in page.read_text()
    assert report.filled(page, report.blocks(report.recorded_runs())) == page.read_text()
