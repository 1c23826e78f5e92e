"""The end of a run: its records, metrics, report and card, and what it prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.evaluation.diagnosis import result_warnings
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.evaluation.formatting import metrics_table, set_title, summary_table
from conftuner_trl.evaluation.overview import Results, overall_verdict, task_means
from conftuner_trl.evaluation.report import write_report
from conftuner_trl.evaluation.scores import score
from conftuner_trl.evaluation.verdict import next_step
from conftuner_trl.hub.card import FINDINGS, findings_in, results_of, write_card
from conftuner_trl.hub.drift_baseline import write_drift_baseline
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.records import TRANSIENT, Record, failures, labelled
from conftuner_trl.run.evaluator import RecordsByMethod
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.storage import write_json, write_records


def save_results(
    experiment: Experiment,
    folder: RunFolder,
    methods: dict[str, RecordsByMethod],
    replies: list[Record],
    others: Mapping[str, Sequence[Any]],
) -> None:
    """Write all that follows from each set's records by method, the training `replies` and the `others`.

    Those are the records behind each of the `FINDINGS`.
    """
    print_main("Writing the report.")
    folder.check_no_file_was_added()
    graded, spec = labelled(replies), experiment.spec
    # The model is used under the prompt that is saved with it, so the sets that had that one stand for its traffic.
    alike = [split.name for split in experiment.eval_sets if split.prompt == spec.prompt] or list(methods)
    if rated := [record for name in alike for record in methods[name].get("tuned", ())]:
        unrated = (graded or replies) if spec.keeps_replies and experiment.train_sets else ()
        write_drift_baseline(folder.path, Traffic.of(rated, unrated))
    for name, by_method in methods.items():
        for method, records in by_method.items():
            write_records(folder.records_path(f"{name}/{method}"), ({**r, "scored_by": method} for r in records))
    results = {name: {method: score(rows) for method, rows in by_method.items()} for name, by_method in methods.items()}
    write_json(folder.path / "metrics.json", results)
    about = f"{_about(experiment, graded)} {overall_verdict(results)}".strip()
    for name in filter(others.get, others):
        write_records(folder.records_path(name), others[name])
    write_report(folder.path / "report.html", methods, about=about, findings=findings_in(folder).values())
    if experiment.peft_config:
        write_card(folder.path, folder.path, str(folder.final_path))
        folder.reach("trained")
    everything = (record for by_method in methods.values() for records in by_method.values() for record in records)
    if set(failures(everything)) & set(TRANSIENT):
        print_main(
            "Warning: some calls to an endpoint failed, and are left ungraded. The same command tries them again."
        )
    else:
        folder.reach("finished")


def print_results(results: Results, folder: RunFolder, has_adapter: bool) -> None:
    """Print each set's table and warnings, the means over sets, where the files are, and then the verdicts."""
    for name, methods in results.items():
        print_main(f"\n{set_title(name, methods)}\n{metrics_table(methods)}")
        for warning in result_warnings(methods):
            print_main(f"Warning: {warning}")
    if means := task_means(results):
        print_main(f"\n{summary_table(means)}\n{overall_verdict(results)}")
    print_main(f"\n{'The adapter, ' if has_adapter else ''}metrics.json and report.html are in {folder.path}.")
    found = run_on_main(lambda: results_of(folder.path)) if has_adapter else {}
    for finding in filter(None, map(found.get, FINDINGS)):
        print_main(f"\n{finding}")
    if verdicts := found.get("verdicts"):
        print_main("\n" + "\n".join(f"{name}: {verdict}" for name, verdict in verdicts.items()))
        print_main(f"Next: {next_step(verdicts.values())}")


def _about(experiment: Experiment, graded: list[Record]) -> str:
    """What the report says first: the model, and the labels that it learned from."""
    name, wrong = Path(experiment.source.model_name_or_path).name, sum(not record["correct"] for record in graded)
    about = f"The model is {name}."
    if graded:
        about += f" There were {len(graded)} labelled replies to learn from, of which {wrong} were wrong."
    elif experiment.spec.without_labels and (experiment.train_sets or experiment.earlier_replies):
        about += f" {experiment.spec.without_labels}"
    if marked := sum(bool(record.get("wrong_spans")) for record in graded):
        about += f" In {marked}, the wrong part was marked."
    tested = (record for split in experiment.eval_sets for record in split.records)
    if judges := Counter(record["graded_by"] for record in (*graded, *tested) if record.get("graded_by")):
        about += (
            f" With the test rows, {judges.total()} labels are a model's and not people's: {' and '.join(judges)} gave "
            "them. So the figures show agreement with that judge."
        )
    return about
