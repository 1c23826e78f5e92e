import pytest
import torch

from conftuner_trl import ConfTunerError, tokenized_brier_score
from conftuner_trl.prompting.scales import SCALES
from conftuner_trl.trainer.loss import binomial_over_levels, top_k_kl


def expected_loss(logits, p, values=None):
    ones = torch.ones(len(logits))
    return p * tokenized_brier_score(logits, ones, values) + (1 - p) * tokenized_brier_score(logits, 0 * ones, values)


def test_worked_example():
    logits = torch.tensor([[0.2, 0.3, 0.5]] * 2).log()
    assert tokenized_brier_score(logits, torch.tensor([1, 0])).tolist() == pytest.approx([0.275, 0.575])


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_expected_loss_is_lowest_on_the_level_nearest_p(scale):
    torch.manual_seed(0)
    values = torch.tensor(scale.values, dtype=torch.float64)
    certain = torch.eye(len(values), dtype=torch.float64).log()
    for p in [0.0, 1.0, *torch.rand(200).tolist()]:
        losses = expected_loss(certain, p, values)
        assert losses.argmin() == scale.nearest(p)
        assert (expected_loss(5 * torch.randn(50, len(values)).double(), p, values) >= losses.min() - 1e-12).all()


@pytest.mark.parametrize("top", [1, 9, 100])
def test_levels_are_evenly_spaced_by_default(top):
    for p in (0.03, 0.371, 0.856):
        assert expected_loss(torch.eye(top + 1).log(), p).argmin() == round(p * top)


def test_half_precision_and_extreme_logits_give_finite_gradients():
    logits = torch.tensor([[1e4, -1e4, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    loss = tokenized_brier_score(logits, torch.tensor([True]))
    loss.sum().backward()
    assert loss.dtype == torch.float32 and loss.item() == 1 and logits.grad.isfinite().all()


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ConfTunerError, match="batch"):
        tokenized_brier_score(torch.zeros(3, 10), torch.zeros(3, 1))


@pytest.mark.parametrize("scale", ["percent", "0-100"])
def test_bell_is_a_distribution_around_its_centre(scale):
    values, centres = torch.tensor(SCALES[scale].values), torch.tensor([0.0, 0.03, 0.3, 0.5, 0.93, 0.99])
    shares = binomial_over_levels(centres, values)
    assert shares.sum(1).tolist() == pytest.approx([1] * 6)
    assert (shares @ values).tolist() == pytest.approx(centres.tolist(), abs=0.01)
    assert binomial_over_levels(torch.tensor([0.004, 0.012, 0.023]), values).argmax(1).tolist() == [0, 1, 2]


def test_coarse_kl_counts_the_other_tokens_as_one():
    model, target = torch.tensor([0.5, 0.2, 0.3]), torch.tensor([0.7, 0.1, 0.2])
    assert torch.isclose(top_k_kl(model[:2].log(), target[:2].log()), (target * (target / model).log()).sum())
