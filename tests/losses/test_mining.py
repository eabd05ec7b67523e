"""What is particular to the losses that mine. test_pairs.py has what all pairs share."""

import math

import pytest
import torch
from compare import error, modes, value_and_gradients
from pytorch_metric_learning import distances, losses, miners, reducers
from table import BY_NAME

import gpuloss
from gpuloss import functional as G


def batch(device):
    return BY_NAME["batch_hard"].inputs((60, 8), torch.float64, device)


@modes
@pytest.mark.parametrize("epsilon", [None, 0.1])
@pytest.mark.parametrize("options", [(), (3.0, 20.0, 0.1)], ids=str)
def test_multi_similarity_equals_the_library(options, epsilon, mode, device):
    x, labels = batch(device)
    labels = labels % 9  # its versions differ on an anchor that keeps no pair
    mined = None if epsilon is None else miners.MultiSimilarityMiner(epsilon)(x, labels)
    want = value_and_gradients(
        losses.MultiSimilarityLoss(*options), [x, labels], indices_tuple=mined
    )
    with gpuloss.backend(mode):
        got = value_and_gradients(
            gpuloss.MultiSimilarityLoss(*options, epsilon=epsilon), [x, labels]
        )
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


@modes
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_batch_hard_equals_the_library(normalize, soft, mode, device):
    inputs, distance = batch(device), distances.LpDistance(normalize_embeddings=normalize)
    theirs = losses.TripletMarginLoss(
        0.2, smooth_loss=soft, distance=distance, reducer=reducers.MeanReducer()
    )
    mined = miners.BatchHardMiner(distance=distance)(*inputs)
    want = value_and_gradients(theirs, inputs, indices_tuple=mined)
    with gpuloss.backend(mode):
        got = value_and_gradients(
            gpuloss.BatchHardTripletLoss(0.2, normalize=normalize, soft=soft), inputs
        )
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-8)


@modes
@pytest.mark.parametrize("copies", [2, 9001])
def test_a_tie_goes_to_the_lowest_index(copies, mode, device):
    gallery = torch.tensor([[1.0, 0], [0, 3], [0, 1], [3, 0]], device=device).repeat(copies, 1)
    labels = (gallery.sum(1) == 3).long()

    def loss(x, gallery):
        return G.batch_hard_triplet_loss(
            x, labels[1:2], normalize=False, ref_emb=gallery, ref_labels=labels
        )

    with gpuloss.backend(mode):
        value, _, gradient = value_and_gradients(loss, [gallery[:1] * 0, gallery], torch.ones_like)
    assert value.item() == pytest.approx(2.05)
    assert gradient[:2].tolist() == [[-1, 0], [0, 1]]
    assert gradient[2:].eq(0).all()


@modes
@pytest.mark.parametrize("normalize", [False, True])
def test_a_collapsed_batch_has_the_margin_and_no_gradient(normalize, mode, device):
    x, labels = torch.randn(5, device=device).repeat(40, 1), torch.arange(40, device=device) % 4
    x = x * (labels[:, None] + 1).double() if normalize else x
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(
            G.batch_hard_triplet_loss, [x, labels], normalize=normalize
        )
    assert value.item() == pytest.approx(0.05)
    assert gradient.eq(0).all()


def test_rows_too_long_to_compare_give_nan(device):
    x, labels = torch.randn(32, 64, device=device) * 3e18, torch.arange(32, device=device) % 4
    assert G.batch_hard_triplet_loss(x, labels, normalize=False).isnan()


def test_close_rows_keep_their_distance(device):
    """A product of these rows resolves a distance of 1e-3 at best."""
    x, labels = (
        torch.randn(16, device=device) + 1e-5 * torch.randn(3, 16, device=device),
        torch.tensor([0, 0, 1], device=device),
    )
    anchors, positives = x[:2].double(), x[[1, 0]].double()
    want = (anchors - positives).norm(dim=1) - (anchors - x[2]).norm(dim=1) + 1e-4
    got = G.batch_hard_triplet_loss(x, labels, 1e-4, normalize=False, reduction="none")
    assert error(got[:2], want) < 1e-6


@modes
def test_sharp_and_tiny_shares_keep_their_digits(mode, device):
    x, labels = torch.eye(8, device=device), torch.arange(8, device=device)
    with gpuloss.backend(mode):
        tiny = G.multi_similarity_loss(x, labels)
        sharp = G.multi_similarity_loss(x, labels // 2, 1e4, 1e4)
    assert tiny.item() == pytest.approx(7 * math.exp(-25) / 50, rel=1e-4, abs=0)
    assert sharp.item() == pytest.approx(0.5)


X, Y = torch.ones(4, 3), torch.arange(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: G.multi_similarity_loss(X, Y, 0), "alpha must be from"),
        (lambda: G.multi_similarity_loss(X, Y, beta=-1), "beta must be from"),
        (lambda: G.multi_similarity_loss(X, Y, epsilon=math.inf), "epsilon must be finite"),
        (lambda: G.batch_hard_triplet_loss(X, Y, math.nan), "margin must be finite"),
        (lambda: gpuloss.BatchHardTripletLoss()(X, Y, (Y, Y, Y)), "indices_tuple must be None"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def exact_batch_hard(x, labels, normalize):
    x = x / x.norm(dim=1, keepdim=True) if normalize else x
    same = labels[:, None] == labels
    with torch.no_grad():
        apart = torch.stack([(x - row).norm(dim=1) for row in x])
    far = x[apart.where(same, -1).argmax(1)]
    near = x[apart.where(~same, math.inf).argmin(1)]
    return ((x - far).norm(dim=1) - (x - near).norm(dim=1) + 0.05).relu().mean()


@modes
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("clusters", [1, 3])
@pytest.mark.parametrize("shape", [(60, 8), (300, 130), (2100, 256)], ids=str)
def test_batch_hard_orders_rows_that_lie_close_together(shape, clusters, normalize, mode, device):
    """A product of these rows has lost most digits of their distances."""
    if shape[0] > 2000 and (device.type == "cpu" or mode == "torch"):
        pytest.skip("only a GPU's products change with the size")
    places = torch.arange(shape[0], device=device)
    x = torch.randn(clusters, shape[1], device=device)[places % clusters]
    inputs = [x + 1e-3 * torch.randn_like(x), places % 7]
    want = value_and_gradients(
        exact_batch_hard, [inputs[0].double(), inputs[1]], normalize=normalize
    )
    with gpuloss.backend(mode):
        got = value_and_gradients(G.batch_hard_triplet_loss, inputs, normalize=normalize)
    assert max(map(error, got, want)) < 1e-4
