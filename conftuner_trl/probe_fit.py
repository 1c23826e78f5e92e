"""The regressions that give one layer's probes and detectors."""

from collections.abc import Sequence

import torch
from accelerate.utils import reduce
from torch import Tensor

# Each probe is for some kinds of position, and is kept quiet on the others with a small weight. A low rank keeps the
# first ones. A probe for all the positions at once fits each of them worse.
_PROBES = (("root",), ("later",), ("break",), ("last",), ("root", "later"), ("cue",), ("root", "later", "cue", "break"))
_ELSEWHERE = 0.3
# The weights of staying quiet on the answer and on the prompt's shared prefix, where any output changes the answers.
_PROBE_QUIET = 2.0
_DETECTOR_QUIET = 0.3
_RIDGE = 0.08
_PROBE_SIZE = 2.0


class Moments:
    """Running sums over one input, and the outputs of the layers that read it. `kinds` names each marked position.

    `prefix` is the [tokens, size] input along the start that all prompts share.
    """

    def __init__(self, kinds: Sequence[str], prefix: Tensor) -> None:
        self.prefix = prefix
        self.places = {kind: [i for i, other in enumerate(kinds) if other == kind] for kind in kinds}
        self.sums: dict[str, Tensor] = {}

    def add(self, marked: Tensor, answer: Tensor, outputs: Sequence[Tensor], scores: Tensor) -> None:
        """`marked` and `outputs` are [rows, positions, size], and `answer` is [tokens, size]."""
        parts = {"probe": torch.einsum("b,bpd->pd", scores, marked), "mean": marked.sum(0)}
        for i, output in enumerate(outputs):
            parts |= {f"output {i}": output.sum(0), f"square {i}": output.square().sum(0)}
        for name, part in parts.items():
            self.sums[name] = self.sums.get(name, 0) + part
        vectors = {kind: marked[:, places].flatten(0, 1) for kind, places in self.places.items()} | {"answer": answer}
        for name, x in vectors.items():
            if name not in self.sums:
                self.sums[name] = x.new_zeros(x.shape[1], x.shape[1])
            self.sums[name].addmm_(x.T, x)

    def fit(self, count: int, ranks: Sequence[int], generator: torch.Generator) -> list[Tensor]:
        """Each layer's [rank, inputs] `A`, whose rows' outputs vary about as much as the layer's own do."""
        moments = {name: reduce(self.sums.pop(name), "sum") / count for name in list(self.sums)}
        mean, probe = moments["mean"], moments["probe"]
        # Second moments, per marked position.
        marked = torch.stack([moments[kind] for kind in self.places]).sum(0) / len(mean)
        answer = moments["answer"] / len(mean)
        variance = (marked.diagonal() - mean.square().mean(0)).clamp(min=0)
        ridge = _RIDGE * (variance + 0.1 * variance.mean()) + 1e-4 * (marked + answer).diagonal() + 1e-12
        both = marked + answer
        quiet = answer + self.prefix.T @ self.prefix / max(1, len(self.prefix))

        def scaled(weights: Tensor, gram: Tensor) -> Tensor:
            size = ((weights @ gram) * weights).sum(1, keepdim=True)
            floor = 0.1 * (weights.square() * ridge).sum(1, keepdim=True)  # for fewer rows than inputs
            return weights / (size.maximum(floor) + 1e-20).sqrt()

        probes, constants = [], mean.double().T @ mean.double()
        for kinds in dict.fromkeys(tuple(kind for kind in kinds if kind in self.places) for kinds in _PROBES):
            if places := [place for kind in kinds for place in self.places[kind]]:
                own = torch.stack([moments[kind] for kind in kinds]).sum(0) / len(places)
                factor = _factor(own + _ELSEWHERE * marked + _PROBE_QUIET * quiet + constants, ridge)
                probes.append(_PROBE_SIZE * scaled(_solve(factor, probe[places].mean(0, keepdim=True)), own + both))
        factor = _factor(marked + _DETECTOR_QUIET * quiet, ridge)
        lone = [places[0] for kind, places in self.places.items() if kind in ("root", "break", "last")]
        detectors = scaled(_solve(factor, torch.cat([mean, probe[lone]])), both).split(1)
        pairs = [row for pair in zip(probes, detectors, strict=False) for row in pair]
        fitted = torch.cat([*pairs, *probes[len(detectors) :], *detectors[len(probes) :]])

        found = []
        for i, rank in enumerate(ranks):
            noise = torch.randn(len(marked), max(0, rank - len(fitted)), generator=generator).to(factor)
            rest = scaled(torch.linalg.solve_triangular(factor.T, noise, upper=True).T.float(), both) / 3
            spread = (moments[f"square {i}"] - moments[f"output {i}"].square()).mean().clamp(min=0).sqrt()
            found.append((torch.cat([fitted[:rank], rest]) * spread).cpu())
        return found


def _factor(gram: Tensor, ridge: Tensor) -> Tensor:
    return torch.linalg.cholesky(gram.double() + ridge.diag())


def _solve(factor: Tensor, wanted: Tensor) -> Tensor:
    return torch.cholesky_solve(wanted.double().T, factor).T.float()
