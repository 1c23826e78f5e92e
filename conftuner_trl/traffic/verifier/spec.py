"""A verifier: it reads another model's reply once, and gives a level after each sentence."""

import logging
import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from tqdm.auto import tqdm

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.calibration import Rate, ReplyCalibration
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.prompting.prompts import Conversation
from conftuner_trl.prompting.scales import Scale, get_scale
from conftuner_trl.records import Record, has_label, has_reply, updated
from conftuner_trl.rows.encoding import EncodedReply
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow, Part
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.probe_init import MarkedRow
from conftuner_trl.teacher.study import Study
from conftuner_trl.traffic.verifier.calibration import fit_sentence_calibration, teacher_chances
from conftuner_trl.traffic.verifier.entailment import load_judge
from conftuner_trl.traffic.verifier.evidence import as_evidence
from conftuner_trl.traffic.verifier.features import sentence_features
from conftuner_trl.traffic.verifier.objective import SentenceObjective
from conftuner_trl.traffic.verifier.rater import VerifierRater
from conftuner_trl.traffic.verifier.relay import build_relay, has_relay, missing_step
from conftuner_trl.traffic.verifier.sentences import DOUBTFUL, sentence_grades, split_sentences
from conftuner_trl.traffic.verifier.support import has_no_source
from conftuner_trl.traffic.verifier.teacher import sentence_targets

logger = logging.getLogger(__name__)


class VerifierSpec(Spec):
    """Rates each sentence at its last token. Its plain LoRA starts as a *relay* of a probe's score to the top layer."""

    can_write, rater, objective = False, VerifierRater, SentenceObjective
    without_labels = (
        "This verifier learned from an NLI model's labels. Its `calibrated` ranks replies, but its scale is "
        "unchecked, and no threshold is promised. To check it, draw an audit with `conftuner sample LOG --size 200 "
        "--output audit.xlsx`, label that, and give it to `conftuner threshold` or `conftuner calibrate`."
    )
    threshold_column = "calibrated"  # the stated confidence knows no conflicts, and sinks with a reply's length
    fixed_keys: ClassVar[Mapping[str, Any]] = {
        "preserve_answers": False,
        **dict.fromkeys(("format_weight", "answer_kl_weight", "answer_loss_weight"), 0.0),
    }
    fixed_because = "A verifier writes nothing, and its adapter acts over the whole reply"

    def levels(self, encoder: ChatEncoder) -> LevelTree:
        """The tokens of the prompt's scale, read straight after each sentence with no `Confidence:` cue."""
        return SentenceLevels(encoder, get_scale(self.prompt.scale))

    @classmethod
    def learning_rate(cls, args: Any, stack: Sequence[Any] = (), probes: dict[str, Any] | None = None) -> float:
        """The default learning rate: 1e-2 with a relay, since only the top layer is then trained, or else 1e-3."""
        if probes and (missing := missing_step(stack, probes)):
            logger.warning(f"Warning: this verifier will learn less well. {missing}.")
        can_relay = probes is None or has_relay(stack, probes)
        return 1e-2 if can_relay and args.teacher_weight and args.probe_init is not False else 1e-3

    def check_log(self, logged: Sequence[Record]) -> None:
        """Refuse a log that has neither sources nor labels."""
        if logged and has_no_source(logged, self.prompt):
            found = "These conversations hold no source, so there is nothing to check the replies against"
            if not any(map(has_label, logged)):
                raise ConfTunerError(f"{found}. Name the source with --context_column, or give labels.")
            logger.warning(f"Warning: {found}. The verifier has only the labels and its own knowledge to go by.")

    def with_own_labels(self, records: Sequence[Record], levels: LevelTree) -> list[Record]:
        """The replies of a log with no labels, graded by the NLI model and the words that their sources lack."""
        graded, replied = [], list(filter(has_reply, records))
        for record in tqdm(replied, "Checking the replies", mininterval=1, delay=2):
            row, sentences = self.encode(record, levels), split_sentences(record["response"] or "")
            chances = teacher_chances(sentence_features(row, None, levels.encoder)[1:])
            wrong = [list(span) for span, chance in zip(sentences, chances, strict=True) if chance < DOUBTFUL]
            labels = {"correct": not wrong, "wrong_spans": wrong, "row_origin": Origin.INFERRED}
            graded += [updated(record, labels)] if sentences else []
        return graded

    def conversation(self, record: Mapping[str, Any]) -> Conversation:
        """The conversation, less what is no evidence for a reply."""
        messages = self.prompt.messages(record)
        return Conversation(as_evidence(messages), getattr(messages, "tools", None))

    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The tokens of the reply as it was logged, and a part for each of its sentences."""
        response, encoder = record["response"] or "", levels.encoder
        closed_thought = encoder.reply([], "")  # which closes any thought that the prompt opens
        (tokens, starts), sentences = encoder.with_starts(response), split_sentences(response)
        parts, skipped = [], len(closed_thought)
        for (start, end), grade in zip(sentences, sentence_grades(record, sentences), strict=True):
            # The tokens that share a character's bytes all start where it does.
            first = bisect_left(starts, starts[max(0, bisect_right(starts, start) - 1)])
            parts.append(Part("", (), skipped + first, skipped + bisect_left(starts, end), grade))
        return (*closed_thought, *tokens, encoder.tokenizer.eos_token_id), parts

    def teach(self, study: Study) -> list[RowTargets]:
        """Each row's targets, from a teacher that probes the hidden states of each sentence."""
        load_judge()  # so that a run which can't have it fails before training
        return sentence_targets(study)

    def start_adapter(self, study: Study, targets: Sequence[RowTargets], layers: dict[str, Any]) -> dict[str, Tensor]:
        """Start the adapter as a relay. Its probes are *quiet*, near zero, on one other sampled token per sentence."""
        position_types = ["root", "later", "later"][: len(study.levels.forks)]
        at_ends, on_means = [], []
        for row, layout, found in zip(study.rows, study.layouts, targets, strict=True):
            start, estimates = len(row.prompt_ids), found.probabilities[1:]
            ends = [place for root, *later in layout.forks[1:] for place in (root, *later[:1], *later[1:][-1:])]
            others = sorted(set(range(start, len(layout.tree.tokens))) - set(ends))
            quiet = sorted(random.Random(len(others)).sample(others, min(len(others), len(row.parts))))
            at_ends.append(MarkedRow(layout.tree, estimates, ends, position_types, quiet))

            spans = [range(start + part.start, start + part.stop) for part in row.parts]
            within = [place for span in spans for place in span]
            quiet = [random.Random(span.stop).choice(span) for span in spans]
            on_means.append(MarkedRow(layout.tree, estimates, within, ["root"], quiet, pooled=list(map(len, spans))))
        return build_relay(study, layers, at_ends, on_means)

    def calibrate(
        self, rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, levels: LevelTree
    ) -> ReplyCalibration:
        """Fit `calibrated` on each sentence's confidence level and on how well the source supports it."""
        return fit_sentence_calibration(rows, targets, rate, levels.encoder)


class SentenceLevels(LevelTree):
    """Levels that follow each sentence with no cue. The whole reply has none of its own."""

    first_stated = 1

    def __init__(self, encoder: ChatEncoder, scale: Scale) -> None:
        super().__init__(encoder, scale)
        self.cue = []

    def read(self, logits: Tensor) -> Levels:
        """One row's levels. The reply's is the product of its sentences', and is stated no higher than the lowest."""
        found = super().read(logits)
        found["mean"][0] = whole = math.prod(found["mean"][1:], start=1.0)
        found["stated"][0] = min([self.scale.values[self.scale.nearest(whole)], *found["stated"][1:]])
        return found
