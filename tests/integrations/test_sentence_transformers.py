"""The swap for sentence-transformers' ranking loss, against the library's own."""

import pytest
import torch
import torch.distributed as dist
from compare import error, value_and_gradients
from ranks import spawn
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers

import gpuloss
from gpuloss.integrations.sentence_transformers import MultipleNegativesRankingLoss

KINDS = (MultipleNegativesRankingLoss, losses.MultipleNegativesRankingLoss)
BOTH_WAYS = {"directions": ("query_to_doc", "doc_to_query")}
SYMMETRIC = {**BOTH_WAYS, "partition_mode": "per_direction"}


def bag_of_letters(device):
    tokenizer = Tokenizer(models.WordLevel({chr(97 + i): i for i in range(26)}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    embedding = modules.StaticEmbedding(tokenizer, embedding_dim=16)
    return SentenceTransformer(modules=[embedding], device=str(device))


def results(loss, model, texts):
    features = [util.batch_to_device(model.preprocess(column), model.device) for column in texts]
    value = loss(features, None)
    return value, torch.autograd.grad(value, list(model.parameters()))[0]


def columns(count):
    letters = torch.randint(97, 123, (count, 9, 4)).tolist()
    return [[" ".join(map(chr, text)) for text in column] for column in letters]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    "options", [{}, {"similarity_fct": util.dot_score, "scale": 0.5}, SYMMETRIC]
)
@pytest.mark.parametrize("matryoshka", [False, True])
def test_a_models_gradient(count, options, matryoshka, device):
    model, texts = bag_of_letters(device), columns(count)
    both = [kind(model, **options) for kind in KINDS]
    if matryoshka:
        both = [losses.MatryoshkaLoss(model, loss, [16, 8]) for loss in both]
    for got, want in zip(*(results(loss, model, texts) for loss in both), strict=True):
        assert error(got, want) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        BOTH_WAYS,
        {"similarity_fct": util.euclidean_sim},
        {"hardness_mode": "all_negatives", "hardness_strength": 1.0},
    ],
)
def test_other_options_run_the_librarys_code(options):
    model, texts = bag_of_letters("cpu"), columns(2)
    ours, theirs = (kind(model, **options) for kind in KINDS)
    with pytest.raises(gpuloss.UnsupportedError, match=next(iter(options))):
        results(ours, model, texts)
    with gpuloss.backend("auto"):
        torch.testing.assert_close(results(ours, model, texts), results(theirs, model, texts))


def test_float16_with_a_zero_row(device):
    inputs = list(torch.randn(2, 6, 8, device=device).half())
    inputs[0][0] = 0
    got, want = (kind(None).compute_loss_from_embeddings(inputs, None) for kind in KINDS)
    torch.testing.assert_close(got, want)


def work(_device):
    torch.manual_seed(dist.get_rank())
    inputs = list(torch.randn(3, 7, 8))
    for options in ({}, SYMMETRIC):
        both = [kind(None, gather_across_devices=True, **options) for kind in KINDS]
        with gpuloss.backend("native"):
            got, want = (
                value_and_gradients(lambda *x, f=f: f.compute_loss_from_embeddings(x, None), inputs)
                for f in both
            )
        dist.all_reduce(want[0])
        want[0] /= dist.get_world_size()
        torch.testing.assert_close(got, want)


def test_two_ranks(tmp_path):
    spawn(work, 2, "gloo", "cpu", tmp_path)
