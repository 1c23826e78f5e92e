"""A verifier: it reads another model's reply once, and gives a level after each sentence."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from conftuner_trl.calibration.replies import Rate, ReplyCalibration
from conftuner_trl.calibration.sentences import fit_sentence_calibration
from conftuner_trl.kinds.spec import Spec
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import LevelTree, SentenceLevels
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Record, updated
from conftuner_trl.rows.encoding import EncodedReply, encode_sentences
from conftuner_trl.rows.made_up import made_up_rows
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.probe_init import MarkedRow
from conftuner_trl.teacher.relay import build_relay
from conftuner_trl.teacher.study import Study
from conftuner_trl.teacher.targets import sentence_targets

_MORE_WITHOUT_LABELS = 3
# At full weight, made-up rows draw the probe away from real errors.
_WEIGHT_BESIDE_LABELS = 0.05


class VerifierSpec(Spec):
    """A row has a slot at each sentence's last token. The adapter is a plain LoRA, which starts as a relay."""

    is_verifier = True
    fixed_keys: ClassVar[Mapping[str, Any]] = {
        "preserve_answers": False,
        **dict.fromkeys(("format_weight", "answer_kl_weight", "answer_loss_weight"), 0.0),
    }
    fixed_because = "A verifier writes nothing, and its adapter acts over the whole reply"

    def levels(self, encoder: ChatEncoder) -> LevelTree:
        """With no cue."""
        return SentenceLevels(encoder, get_scale(self.prompt.scale))

    def made_up(self, records: Sequence[Record], share: float) -> list[Record]:
        """With cut sources and edited sentences. Beside real labels, they are fewer and count for little."""
        if all(record["correct"] is None for record in records):
            return made_up_rows(records, self.prompt, _MORE_WITHOUT_LABELS * share)
        return [
            updated(row, {"row_weight": _WEIGHT_BESIDE_LABELS}) for row in made_up_rows(records, self.prompt, share)
        ]

    def encode_reply(self, record: Mapping[str, Any], levels: LevelTree) -> EncodedReply:
        """The reply as it was logged, and its sentences."""
        return encode_sentences(record, levels.encoder)

    def teach(self, study: Study) -> list[RowTargets]:
        """From a probe on each sentence."""
        return sentence_targets(study)

    def start_adapter(self, study: Study, targets: Sequence[RowTargets], layers: dict[str, Any]) -> dict[str, Tensor]:
        """As a relay. Its probes stay quiet on a sample of the reply's other tokens, one for each sentence."""
        kinds = ["root", "later", "later"][: len(study.levels.forks)]
        at_ends, on_means = [], []
        for row, layout, found in zip(study.rows, study.layouts, targets, strict=True):
            start, estimates = len(row.prompt_ids), found.probabilities[1:]
            ends = [place for root, *later in layout.forks[1:] for place in (root, *later[:1], *later[1:][-1:])]
            others = sorted(set(range(start, len(layout.tree.tokens))) - set(ends))
            quiet = sorted(random.Random(len(others)).sample(others, min(len(others), len(row.parts))))
            at_ends.append(MarkedRow(layout.tree, estimates, ends, kinds, quiet))

            spans = [range(start + part.start, start + part.stop) for part in row.parts]
            within = [place for span in spans for place in span]
            quiet = [random.Random(span.stop).choice(span) for span in spans]
            on_means.append(MarkedRow(layout.tree, estimates, within, ["root"], quiet, pooled=list(map(len, spans))))
        return build_relay(study, layers, at_ends, on_means)

    def calibrate(
        self, rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, levels: LevelTree
    ) -> ReplyCalibration:
        """On each sentence's level and what the source lacks of it."""
        return fit_sentence_calibration(rows, targets, rate, levels.encoder)
