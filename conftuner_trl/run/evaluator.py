"""Answer and grade a set of questions, and derive each method's records from that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from conftuner_trl.adapters.rater import Rater
from conftuner_trl.distributed import map_across_processes, print_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation import rivals
from conftuner_trl.grading import grade_ungraded, read_response
from conftuner_trl.grading.clarifying import ModelClarifier
from conftuner_trl.hub.calibration_file import calibration_for
from conftuner_trl.hub.metadata import local_folder, read_metadata, spec_of
from conftuner_trl.hub.provenance import rater_name
from conftuner_trl.models.answering import add_logprobs, answer, answer_missing, as_logged, in_chunks, state_confidence
from conftuner_trl.models.chat import Sampling, Writer
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.replies import is_data, parse_reply
from conftuner_trl.records import Record, labelled
from conftuner_trl.run.split import Split

# A set's records, by the method that gave their confidence.
RecordsByMethod = dict[str, list[Record]]


def starting_replies(untuned: RecordsByMethod) -> list[Record]:
    """The graded replies that all the `untuned` methods rate."""
    return next(iter(untuned.values()))


def _asked_alike(train: list[Record]) -> list[Record]:
    """The training replies that had no prompt variant, as evaluation has none. All, if those are graded alike."""
    alike = [record for record in train if "row_opening" not in record]
    return alike if len({record["correct"] for record in alike}) > 1 else train


def graded_answers(
    model: Writer, reader: LocalModel, split: Split, desc: str | None, sampling: Sampling | None = None
) -> list[Record]:
    """The model's graded reply to each question. `desc` names the progress bar. Any `sampling` draws one.

    The `reader` says which answer an unclear reply gave. It is the `model` itself, if that runs in this process.
    """
    replies = map_across_processes(
        lambda part: answer(model, split.prompt, part, split.max_new_tokens, desc, sampling, split.first_limit),
        split.records,
    )
    as_numbers = (parse_reply(reply["response"] or "").confidence is not None for reply in replies)
    if split.prompt.scale == "words" and (count := sum(as_numbers)):
        print_main(f"{desc}: {count} of {len(replies)} replies gave a number, which is read as the nearest word.")
    return _graded(reader, split, replies)


def _graded(reader: LocalModel, split: Split, records: list[Record]) -> list[Record]:
    """A grade that a record already has is kept."""
    ungraded = [record for record in records if record.get("correct") is None]
    graded = iter(map_across_processes(lambda part: split.grade(part, reader), ungraded))
    return [next(graded) if record.get("correct") is None else record for record in records]


def with_cue(model: LocalModel, split: Split, records: list[Record], again: bool = False) -> list[Record]:
    """The records, with the cue added where a reply has no confidence. With `again`, that is done to every reply."""
    desc = f"{split.name}, adding the cue"
    return map_across_processes(lambda part: state_confidence(model, split.prompt, part, desc, again), records)


@dataclass
class Evaluator:
    """Gives the records of each method that a run compares.

    Attributes:
        base: the untuned model.
        answerer: the model that answers before tuning. Usually `base`.
    """

    base: LocalModel
    answerer: Writer

    def starting_answers(self, split: Split, desc: str | None) -> list[Record]:
        """The graded replies before tuning: those that the questions came with, or else the answerer's."""
        if split.prompt.from_application:
            return map_across_processes(lambda part: self._own_prompt_answers(split, part, desc), split.records)
        if split.answered:
            logged = [read_response(record, split.prompt.scale) | {"cue_added": False} for record in split.records]
            records = _graded(self.base, split, logged)
        else:
            records = graded_answers(self.answerer, self.base, split, desc)
            if self.answerer is self.base:
                return records
        return map_across_processes(lambda part: add_logprobs(self.base, split.prompt, part, desc), as_logged(records))

    def _own_prompt_answers(self, split: Split, records: Sequence[Record], desc: str | None) -> list[Record]:
        """Each chunk is answered, graded and read by the base model in turn, so that reading starts from its states."""
        rater, done = Rater.of(self.base, split.spec), []
        for chunk in in_chunks(records, desc):
            replied = answer_missing(self.answerer, split.prompt, chunk, split.max_new_tokens, split.first_limit)
            graded = grade_ungraded(replied, split.grader, split.prompt.scale, ModelClarifier(self.base, split.prompt))
            done += rater.untuned(graded)
            self.base.forget(frozen=False)
        return done

    def untuned(self, split: Split, train: list[Record], ask_p_true: bool) -> RecordsByMethod:
        """Every method that needs no tuning. `constant` and `logprob` are fitted on `train`, or else on this set."""
        base = self.starting_answers(split, f"{split.name}, base model")
        if not split.prompt.from_application:
            base = self.with_confidence(split, base)
        methods = Rater.of(self.base, split.spec).rivals(_asked_alike(train) or labelled(base), base)
        if ask_p_true and "base" in methods:
            from conftuner_trl.models.p_true import p_true

            desc = f"{split.name}, P(True)"
            methods["p_true"] = rivals.with_confidences(
                base, map_across_processes(lambda part: p_true(self.base, part, desc), base)
            )
        return methods

    def with_confidence(self, split: Split, replies: list[Record]) -> list[Record]:
        """The untuned model's replies, each with the confidence that it states."""
        return with_cue(self.base, split, replies)

    def tuned(
        self, model: LocalModel, split: Split, base: list[Record] | None = None, sampling: Sampling | None = None
    ) -> RecordsByMethod:
        """The tuned model's records, with `calibrated` and the fields' ratings where the adapter has those."""
        adapter, desc, cueing = str(model.source.adapter), f"{split.name}, rating", f"{split.name}, tuned model's cue"
        saved = spec_of(read_metadata(adapter))
        calibration = (
            calibration_for(adapter, model.source.digests())
            if split.prompt.scale == saved.prompt.scale or split.prompt.from_application
            else None
        )
        rater = Rater.of(model, replace(split.spec, parts=saved.parts), calibration)
        answers_anew = split.gradable and not split.spec.keeps_replies
        if answers_anew:
            replies = graded_answers(model, model, split, f"{split.name}, tuned model", sampling)
        else:  # the model rates the starting replies, which `base` holds if they are at hand
            replies = base or self.starting_answers(split, f"{split.name}, replies")
        # `tuned` is what the model writes unaided. If it left confidences out, `tuned_cued` has the cue added.
        methods = {
            "tuned": map_across_processes(lambda part: rater.stated(part, [answers_anew] * len(part), cueing), replies)
        }
        if answers_anew and split.spec.states_confidence:
            pairs = zip(replies, methods["tuned"], strict=True)  # JSON is meant to get its confidence from the cue
            unaided = [cued if is_data(reply["response"] or "") else reply for reply, cued in pairs]
            methods = methods if unaided == methods["tuned"] else {"tuned": unaided, "tuned_cued": methods["tuned"]}
        rated_by = rater_name(local_folder(adapter))
        for name, records in methods.items():
            rated = map_across_processes(lambda part: rater.rate(part, desc), records)
            methods[name] = [record | {"rated_by": rated_by} for record in rated]
        model.forget(frozen=False)
        for suffix, records in ({"": methods["tuned"]} | rater.by_part(methods["tuned"])).items():
            if records:
                methods[f"tuned{suffix}"] = records
            if records and calibration:
                methods[f"calibrated{suffix}"] = rivals.with_confidences(
                    records, [r.get("calibrated") for r in records]
                )
        return methods

    def own_answers(self, model: LocalModel, split: Split, sampling: Sampling | None = None) -> list[Record]:
        """The tuned model's graded replies, with the cue added where needed, for a job that will replace some."""
        if not split.gradable:
            raise ConfTunerError(
                f"New replies can't be graded: {split.name} has no accepted answers. Give other eval_data."
            )
        methods = self.tuned(model, split, sampling=sampling)
        return methods.get("tuned_cued", methods["tuned"])
