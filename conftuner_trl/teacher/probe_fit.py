"""The ridge regressions that give the rows of one LoRA `A` matrix.

A *probe* is a row whose output follows the teacher's score. A *detector* is a row whose output is high at one position
of the confidence line and low at the others. Both are fitted to be quiet, near zero, wherever an output would change
the answer. Positions come in these types:

    last    the answer's last token          cue     the cue, before its last token
    break   the token that closes it         root    the cue's last token, which predicts the level's first token
    later   later *forks*: positions where the model chooses again, in a level that takes several tokens
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate.utils import reduce
from torch import Tensor

from conftuner_trl.engine.transfers import solving_device, to_host

# The types of position that each probe is for. A low rank keeps the first ones. A single probe for all positions would
# fit each of them worse.
_PROBES = (("root",), ("later",), ("break",), ("last",), ("root", "later"), ("cue",), ("root", "later", "cue", "break"))
# The position types that also get a detector-like row that follows the score there.
_SCORED_DETECTORS = ("root", "break", "last")
# The weight of a probe's staying quiet on the types of position that it is not for.
_ELSEWHERE = 0.3
# The weights of staying quiet on the answer and on the prompt's shared prefix.
_PROBE_QUIET, _DETECTOR_QUIET = 2.0, 0.3
# The ridge penalty on each input, as shares of its variance, of the mean variance, and of its second moment.
_RIDGE, _RIDGE_MEAN_SHARE, _RIDGE_MOMENT_SHARE = 0.08, 0.1, 1e-4
# With fewer rows than inputs, a fit's measured output can be near 0. This share of its penalty is the least counted.
_LEAST_SIZE_SHARE = 0.1
# The size of a probe's output, and the factor by which a random row's is smaller, beside a detector's.
_PROBE_SIZE, _RANDOM_ROW_SHRINK = 2.0, 3


@dataclass
class _Regression:
    """The moments of one layer's input x, as means over the training rows.

    Attributes:
        places: for each position type, its indices among the marked positions.
        mean: [positions, size] E[x].
        with_score: [positions, size] E[score * x].
        by_type: [size, size] E[x x'], summed over the positions of each type.
        marked: [size, size] E[x x'], averaged over all marked positions.
        answer: [size, size] E[x x'], summed over the answer's tokens and divided by the number of marked positions.
        prefix: [tokens, size] x along the prefix that all prompts share.
    """

    places: dict[str, list[int]]
    mean: Tensor
    with_score: Tensor
    by_type: dict[str, Tensor]
    marked: Tensor
    answer: Tensor
    prefix: Tensor

    def __post_init__(self) -> None:
        self.everywhere = self.marked + self.answer
        self.failures: list[Tensor] = []
        # The first token's states can be so large that rounding their products to float32 would outweigh the ridge.
        prefix = self.prefix.double()
        self.quiet = self.answer + prefix.T @ prefix / max(1, len(prefix))
        variance = (self.marked.diagonal() - self.mean.square().mean(0)).clamp(min=0)
        self.ridge = (
            _RIDGE * (variance + _RIDGE_MEAN_SHARE * variance.mean())
            + _RIDGE_MOMENT_SHARE * self.everywhere.diagonal()
            + 1e-12
        )
        self.detector_factor = self._cholesky(self.marked + _DETECTOR_QUIET * self.quiet)

    def probes(self) -> list[Tensor]:
        """The [1, size] probe rows. Penalising the positions' means makes each follow the score and not a constant."""
        constants = self.mean.double().T @ self.mean.double()
        rows = []
        for position_types in dict.fromkeys(
            tuple(position_type for position_type in position_types if position_type in self.places)
            for position_types in _PROBES
        ):
            if places := [place for position_type in position_types for place in self.places[position_type]]:
                own = torch.stack([self.by_type[position_type] for position_type in position_types]).sum(0) / len(
                    places
                )
                factor = self._cholesky(own + _ELSEWHERE * self.marked + _PROBE_QUIET * self.quiet + constants)
                weights = _solve(factor, self.with_score[places].mean(0, keepdim=True))
                rows.append(_PROBE_SIZE * self._unit_output(weights, own + self.everywhere))
        return rows

    def detectors(self) -> Sequence[Tensor]:
        """The [1, size] detector rows: one for each marked position, then those of `_SCORED_DETECTORS`."""
        scored = [places[0] for position_type, places in self.places.items() if position_type in _SCORED_DETECTORS]
        weights = _solve(self.detector_factor, torch.cat([self.mean, self.with_score[scored]]))
        return self._unit_output(weights, self.everywhere).split(1)

    def field_rows(self, mean: Tensor, with_score: Tensor, second_moment: Tensor) -> tuple[Tensor, Tensor]:
        """A probe and a detector for the ends of the fields' cues, from those positions' moments."""
        factor = self._cholesky(second_moment + _ELSEWHERE * self.marked)
        probe, detector = self._unit_output(_solve(factor, torch.stack([with_score, mean])), second_moment).split(1)
        return _PROBE_SIZE * probe, detector

    def random_rows(self, count: int, generator: torch.Generator) -> Tensor:
        """[count, size] random directions in the whitened input, to fill the rank."""
        noise = torch.randn(len(self.marked), count, generator=generator).to(self.detector_factor)
        weights = torch.linalg.solve_triangular(self.detector_factor.T, noise, upper=True).T.float()
        return self._unit_output(weights, self.everywhere) / _RANDOM_ROW_SHRINK

    def _cholesky(self, gram: Tensor) -> Tensor:
        # In place, and in LAPACK's column order, since copies of so large a matrix take a third of the time.
        matrix = gram.to(torch.float64, copy=True).mT
        matrix.diagonal().add_(self.ridge)
        # Reading whether it failed would wait for the device. `fit` looks once for all of a layer's.
        self.failures.append(matrix.new_empty((), dtype=torch.int32))
        return torch.linalg.cholesky_ex(matrix, out=(matrix, self.failures[-1]))[0]

    def _unit_output(self, weights: Tensor, gram: Tensor) -> Tensor:
        """The rows, scaled so that their output has a mean square of 1 on inputs whose second moment is `gram`."""
        size = ((weights @ gram) * weights).sum(1, keepdim=True)
        least = _LEAST_SIZE_SHARE * (weights.square() * self.ridge).sum(1, keepdim=True)
        return weights / (size.maximum(least) + 1e-20).sqrt()


class Moments:
    """Running sums that the probes are fitted from: over one input, and the outputs of the LoRA layers that read it.

    Args:
        position_types: the type of each marked position.
        prefix: [tokens, size] input along the prefix that all prompts share.
    """

    def __init__(self, position_types: Sequence[str], prefix: Tensor) -> None:
        self.prefix = prefix
        self.places = {
            position_type: [i for i, other in enumerate(position_types) if other == position_type]
            for position_type in position_types
        }
        self.sums: dict[str, Tensor] = {}

    def add(self, marked: Tensor, answer: Tensor, outputs: Sequence[Tensor], scores: Tensor) -> None:
        """Add a batch.

        Args:
            marked: [rows, positions, size] input at the marked positions.
            answer: [tokens, size] input along the answers.
            outputs: [rows, positions, output size] of each layer.
            scores: [rows] the teacher's standardised scores.
        """
        parts = {"with score": torch.einsum("b,bpd->pd", scores, marked), "mean": marked.sum(0)}
        for i, output in enumerate(outputs):
            parts |= {f"output {i}": output.sum(0), f"square {i}": output.square().sum(0)}
        for name, part in parts.items():
            self.sums[name] = self.sums.get(name, 0) + part
        vectors = {position_type: marked[:, places].flatten(0, 1) for position_type, places in self.places.items()} | {
            "answer": answer
        }
        for name, x in vectors.items():
            if name not in self.sums:
                self.sums[name] = x.new_zeros(x.shape[1], x.shape[1])
            self.sums[name].addmm_(x.T, x)

    def add_fields(self, x: Tensor, scores: Tensor) -> None:
        """Add the [fields, size] input at the end of each field's cue, and the teacher's [fields] scores."""
        parts = {
            "field count": x.new_tensor(len(x)),
            "field mean": x.sum(0),
            "field score": scores @ x,
            "field": x.T @ x,
        }
        for name, part in parts.items():
            self.sums[name] = self.sums.get(name, 0) + part

    def fit(self, count: int, ranks: Sequence[int], generator: torch.Generator) -> list[Tensor]:
        """Each layer's [rank, size] `A`, from the `count` rows that all processes added."""
        device = solving_device(self.prefix.device)
        moments = {name: reduce(self.sums.pop(name), "sum").to(device) / count for name in list(self.sums)}
        by_type, positions = (
            {position_type: moments[position_type] for position_type in self.places},
            len(moments["mean"]),
        )
        regression = _Regression(
            self.places,
            moments["mean"],
            moments["with score"],
            by_type,
            torch.stack(list(by_type.values())).sum(0) / positions,
            moments["answer"] / positions,
            self.prefix.to(device),
        )
        # Probes and detectors alternate, so that a low rank gets some of each.
        probes, detectors = regression.probes(), regression.detectors()
        if "field" in moments:
            of_fields = (moments[name] / moments["field count"] for name in ("field mean", "field score", "field"))
            probe, detector = regression.field_rows(*of_fields)
            probes, detectors = [probe, *probes], [detector, *detectors]
        pairs = [row for pair in zip(probes, detectors, strict=False) for row in pair]
        fitted = torch.cat([*pairs, *probes[len(detectors) :], *detectors[len(probes) :]])

        matrices = []
        for i, rank in enumerate(ranks):
            rows = torch.cat([fitted[:rank], regression.random_rows(max(0, rank - len(fitted)), generator)])
            # Scaled to vary about as much as the layer's own output, so that one learning rate suits every layer.
            deviation = (moments[f"square {i}"] - moments[f"output {i}"].square()).mean().clamp(min=0).sqrt()
            matrices.append(rows * deviation)
        failures, *matrices = to_host(torch.stack(regression.failures), *matrices)
        if failures.any():
            raise torch.linalg.LinAlgError("The probes can't be fitted: a layer's inputs are not all finite.")
        return matrices


def _solve(factor: Tensor, wanted: Tensor) -> Tensor:
    """[rows, size] weights w with (factor factor') w = each row of `wanted`."""
    return torch.cholesky_solve(wanted.double().T, factor).T.float()
