"""How a verifier rates a reply: from each sentence's level, and from what the source lacks of it."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import expit
from tqdm.auto import tqdm

from conftuner_trl.adapters.rater import Pairs, Rater, RatingInputs
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.models.answering import as_logged
from conftuner_trl.records import FieldRating, Record, updated
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.traffic.verifier.calibration import SentenceCalibration, word_pairs, word_profile
from conftuner_trl.traffic.verifier.claims import claims_nothing
from conftuner_trl.traffic.verifier.entailment import load_judge
from conftuner_trl.traffic.verifier.features import sentence_features, source_of, text_of
from conftuner_trl.traffic.verifier.rivals import by_sentence, for_verifier
from conftuner_trl.traffic.verifier.sentences import split_sentences


class VerifierRater(Rater):
    """A verifier's `Rater`, which reads a confidence level after each sentence, and no log-probabilities."""

    calibration: SentenceCalibration | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._uses_nli = bool(self.calibration and self.calibration.general)
        if self._uses_nli:  # so that a server which lacks the model fails as it starts
            load_judge()

    def untuned(self, records: Sequence[Record], desc: str | None = None) -> list[Record]:
        """The records as they were logged, since the untuned model states nothing after a sentence."""
        return as_logged(records)

    def rivals(self, train: Sequence[Record], records: list[Record]) -> dict[str, list[Record]]:
        """The records under each scorer that needs no model: a constant, word overlap and TF-IDF, fitted on `train`."""
        return for_verifier(train, records, self.spec.prompt)

    def by_part(self, records: Sequence[Record]) -> dict[str, list[Record]]:
        """One record for each sentence, if any reply says which of its own are wrong."""
        return {"_sentences": by_sentence(records)} if any(record.get("wrong_spans") for record in records) else {}

    def inputs(self, records: Sequence[Record], desc: str | None = None) -> dict[int, RatingInputs]:
        """The levels and the word features of each record that has a reply, by its index."""
        rows, inputs, encoder = self._rows(records), {}, self.model.encoder
        found = self.model.tuned_levels(list(rows.values()), self.levels, desc)
        shown = tqdm(rows.items(), f"{desc}, checking", disable=not desc, mininterval=1, delay=2)
        for (i, row), levels in zip(shown, found, strict=True):
            features = sentence_features(row, levels["mean"], encoder, self._uses_nli)
            # With fewer sentences to doubt, a reply that was cut off early would look good.
            is_cut_off = self._missing_ending(records[i], row, None) is not None
            is_void = is_cut_off or claims_nothing(records[i]["response"] or "")
            usual = word_pairs(source_of(row, encoder)).intersection(getattr(self.calibration, "usual_pairs", ()))
            profile, text = [*word_profile(row, features), len(usual)], text_of(row.answer_ids, encoder)
            inputs[i] = RatingInputs(row, levels["stated"], None, features, is_void, profile, text)
        return inputs

    def refit(self, pairs: Pairs, correct: Array, folds: Array) -> tuple[SentenceCalibration, list[Any]]:
        """A calibration of sentences that is fitted on newly graded replies, and each reply's estimate out of fold."""
        # A grader may have given a grade since the rows were encoded.
        rows, encoder = [self.encode(record) for record, _ in pairs], self.model.encoder
        # The present calibration may be one that reads no verdict of the NLI model.
        means = (expit([line[0] for line in read.features]).tolist() for _, read in pairs)
        inputs = [sentence_features(row, own, encoder) for row, own in zip(rows, means, strict=True)]
        words = [word_pairs(source_of(row, encoder)) for row in rows]

        def fit(chosen: Array) -> SentenceCalibration:
            return SentenceCalibration.fit(*zip(*compress(zip(rows, inputs, words, strict=True), chosen), strict=True))

        without = {fold: fit(folds != fold) for fold in np.unique(folds)}
        return fit(folds >= 0), [without[fold].estimate(lines)[0] for fold, lines in zip(folds, inputs, strict=True)]

    def _with_parts(self, record: Record, row: LabelledRow, ratings: Sequence[FieldRating]) -> Record:
        is_graded, spans = record.get("correct") is not None, split_sentences(record["response"] or "")
        sentences = [
            {"start": start, "end": end, **rating} | ({"correct": part.correct} if is_graded else {})
            for (start, end), part, rating in zip(spans, row.parts, ratings, strict=True)
        ]
        return updated(record, {"sentences": sentences})
