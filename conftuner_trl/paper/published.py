"""The figures in the ConfTuner paper (arXiv 2508.18847), as (ECE, AUROC) by model, method and dataset."""

DATASETS = ("hotpotqa", "gsm8k", "triviaqa", "strategyqa", "truthfulqa")


def _row(*pairs: tuple[float, float]) -> dict[str, tuple[float, float]]:
    """(ECE, AUROC) pairs by name: for the five datasets and their mean, or for the mean alone."""
    return dict(zip((*DATASETS, "mean")[-len(pairs) :], pairs, strict=True))


PUBLISHED = {
    "Llama-3.1-8B-Instruct": {
        "base": _row((0.480, 0.688), (0.190, 0.503), (0.190, 0.602), (0.147, 0.625), (0.377, 0.543), (0.277, 0.592)),
        "conftuner": _row(
            (0.041, 0.738), (0.128, 0.701), (0.039, 0.682), (0.139, 0.675), (0.196, 0.574), (0.108, 0.674)
        ),
        "ensemble": _row((0.276, 0.593)),
        "lacie": _row((0.239, 0.623)),
        "sayself": _row((0.249, 0.592)),
    },
    "Qwen2.5-7B-Instruct": {
        "base": _row((0.631, 0.686), (0.131, 0.511), (0.430, 0.622), (0.220, 0.606), (0.479, 0.652), (0.378, 0.616)),
        "conftuner": _row(
            (0.421, 0.718), (0.130, 0.584), (0.355, 0.766), (0.182, 0.669), (0.348, 0.693), (0.287, 0.686)
        ),
        "ensemble": _row((0.360, 0.613)),
        "lacie": _row((0.340, 0.646)),
        "sayself": _row((0.341, 0.619)),
    },
    "Ministral-8B-Instruct-2410": {
        "base": _row((0.677, 0.520), (0.293, 0.513), (0.372, 0.508), (0.281, 0.513), (0.575, 0.554), (0.439, 0.522)),
        "conftuner": _row(
            (0.103, 0.791), (0.213, 0.670), (0.174, 0.739), (0.182, 0.515), (0.272, 0.691), (0.188, 0.681)
        ),
        "ensemble": _row((0.417, 0.595)),
        "lacie": _row((0.368, 0.580)),
        "sayself": _row((0.406, 0.574)),
    },
}
