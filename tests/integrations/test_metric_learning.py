"""The FastAP for pytorch-metric-learning, against that library's own."""

import pytest
import torch
from compare import error, value_and_gradients
from pytorch_metric_learning import distances, losses, miners, reducers, regularizers
from table import BY_NAME

import gpuloss
from examples import embed_digits
from gpuloss.integrations.pytorch_metric_learning import FastAPLoss

CASE = BY_NAME["fast_ap"]
OPTIONS = {
    "default": dict,
    "sum": lambda: {"reducer": reducers.SumReducer(), "num_bins": 7},
    "threshold": lambda: {"reducer": reducers.ThresholdReducer(high=0.93)},
    "by_class": lambda: {"reducer": reducers.ClassWeightedReducer(torch.arange(20.0))},
    "regularized": lambda: {"embedding_regularizer": regularizers.LpRegularizer()},
}
MINERS = {"all": None, "pairs": miners.MultiSimilarityMiner(), "triplets": miners.BatchHardMiner()}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("miner", MINERS)
def test_reducers_and_miners(options, miner, device):
    inputs = CASE.inputs((60, 8), torch.float64, device)
    mined = MINERS[miner] and MINERS[miner](*inputs)
    got, want = (
        value_and_gradients(kind(**OPTIONS[options]()).to(device), inputs, indices_tuple=mined)
        for kind in (FastAPLoss, losses.FastAPLoss)
    )
    # Its bin positions are float32.
    assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 1e-5


def test_unreduced_terms_have_the_librarys_indices(device):
    x, labels = CASE.inputs((60, 8), torch.float64, device)

    def terms(kind):
        if hasattr(kind, "loss_terms"):  # from version 3 on
            return kind().loss_terms(x, labels)["loss"]
        return kind(reducer=reducers.DoNothingReducer())(x, labels.cpu())["loss"]

    got, want = terms(FastAPLoss), terms(losses.FastAPLoss)
    assert len(want["indices"]) < 60
    assert torch.equal(got["indices"], want["indices"])
    assert error(got["losses"], want["losses"]) < 1e-5


@pytest.mark.parametrize("reducer", [reducers.MeanReducer, reducers.AvgNonZeroReducer])
def test_gallery_and_nothing_to_rank(reducer, device):
    inputs = [*CASE.inputs((30, 8), device=device), *CASE.inputs((21, 8), device=device)]
    ours = FastAPLoss(reducer=reducer())
    got, want = (
        value_and_gradients(lambda x, y, *rest, loss=loss: loss(x, y, None, *rest), inputs)
        for loss in (ours, gpuloss.FastAPLoss())
    )
    torch.testing.assert_close(got, want)
    value, gradient = value_and_gradients(ours, [inputs[0], torch.arange(30, device=device)])
    assert value == 0
    assert gradient.eq(0).all()


@pytest.mark.parametrize("reducer", [reducers.MeanReducer, reducers.AvgNonZeroReducer])
def test_a_wrappers_list_of_all_pairs(reducer, device):
    x, labels = CASE.inputs((30, 8), torch.float64, device)
    order = torch.randperm(30, device=device)
    same = labels[:, None] == labels[order]
    is_own = torch.arange(30, device=device)[:, None] == order
    listed = (*torch.where(same & ~is_own), *torch.where(~same))
    ours = FastAPLoss(reducer=reducer())
    got = value_and_gradients(lambda x: ours(x, labels, listed, x[order], labels[order]), [x])
    torch.testing.assert_close(got, value_and_gradients(ours, [x, labels]))


class Halved(distances.LpDistance):
    def compute_mat(self, *sides):
        return super().compute_mat(*sides) / 2


@pytest.mark.parametrize("distance", [distances.LpDistance(), Halved(power=2)])
def test_another_distance_is_the_librarys_own(distance):
    inputs = CASE.inputs((20, 8))
    with pytest.raises(gpuloss.UnsupportedError, match="distance is not"):
        FastAPLoss(distance=distance)(*inputs)
    with gpuloss.backend("auto"):
        got = value_and_gradients(FastAPLoss(distance=distance), inputs)
    want = value_and_gradients(losses.FastAPLoss(distance=distance), inputs)
    torch.testing.assert_close(got, want)


def test_refuses_what_it_cannot_honour():
    x, labels = CASE.inputs()
    with pytest.raises(ValueError, match="indices_tuple must be None with ref_emb"):
        FastAPLoss()(x, labels, (labels, labels, labels), x.clone(), labels)


@pytest.mark.parametrize(("ours", "miner"), [(FastAPLoss, "pairs"), (gpuloss.FastAPLoss, "all")])
def test_trainer_takes_the_same_steps(ours, miner, device):
    trainers = pytest.importorskip("pytorch_metric_learning.trainers", reason="only in version 2")

    def trained(kind):
        torch.manual_seed(0)
        x, labels = torch.randn(96, 6, dtype=torch.float64), torch.arange(96) % 6
        trunk = torch.nn.Linear(6, 4, dtype=torch.float64).to(device)
        start = trunk.weight.detach().clone()
        trainers.MetricLossOnly(
            models={"trunk": trunk},
            optimizers={"trunk_optimizer": torch.optim.SGD(trunk.parameters(), lr=0.5)},
            batch_size=32,
            loss_funcs={"metric_loss": kind()},
            mining_funcs={"tuple_miner": MINERS[miner]} if MINERS[miner] else {},
            dataset=torch.utils.data.TensorDataset(x, labels),
            dataloader_num_workers=0,
            data_device=device,
        ).train(num_epochs=2)
        return trunk.weight.detach() - start

    assert error(trained(ours), trained(losses.FastAPLoss)) < 1e-4


def test_the_digits_example_learns_as_the_library_does(tmp_path):
    untrained, ours, theirs, *others = embed_digits.main(
        ["--plot", str(tmp_path / "a.png")]
    ).values()
    assert len(others) == 6
    assert all(other.mean_average_precision > 0.92 for other in others)
    assert untrained.mean_average_precision < 0.7 < 0.95 < ours.mean_average_precision
    assert ours.recall_at_one > untrained.recall_at_one
    assert ours[1:] == pytest.approx(theirs[1:], abs=0.01)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
