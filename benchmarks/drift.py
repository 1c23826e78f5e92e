"""Does the monitor notice a switch of traffic, with no labels? Each run of logs.py gets each log's validation rows.

The rows are not rated, so this counts only what their lengths and words give away. Their ratings could add alarms.
"""

import argparse
from pathlib import Path

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.reading import read_file
from conftuner_trl.evaluation.formatting import markdown_table
from conftuner_trl.hub.drift_baseline import read_drift_baseline
from conftuner_trl.traffic.watch.monitor import judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the logs")
    parser.add_argument("runs", type=Path, help="the output of `logs.py --tune`")
    args = parser.parse_args()
    traffic = {
        path.parent.name: list(read_file(str(path), ["question", "response"], Columns()).records.values())
        for path in sorted(args.folder.glob("*/validation.jsonl"))
    }
    table = []
    for name in (name for name in traffic if (args.runs / name).is_dir()):
        found = (
            judge(rows, "calibrated", None, read_drift_baseline(args.runs / name / "run")) for rows in traffic.values()
        )
        table.append([name, *("alarm" if one["drifted"] else "-" for one in found)])
    print(markdown_table(("Trained on", *traffic), table))


if __name__ == "__main__":
    main()
