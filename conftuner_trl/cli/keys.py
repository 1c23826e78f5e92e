"""The help on the keys that people use most, which is shown without importing torch."""

from dataclasses import fields

from conftuner_trl.run.config import RunConfig

_HELP = {key.name: key.metadata["help"] for key in fields(RunConfig)} | {
    "model_name_or_path": "The base model: a Hub id or a folder.",
    "load_in_4bit": "Quantise the base model, for QLoRA.",
    "lora_r": "The adapter's rank.",
    "output_dir": "Where the adapter, the metrics and the report go.",
    "learning_rate": "By default 1e-3, or 1e-4 for the paper's loss, or 1e-2 for a verifier.",
    "num_train_epochs": "Passes over the training rows.",
    "per_device_train_batch_size": "Rows in each step of each process.",
    "preserve_answers": "Let the adapter act only from the confidence on, so that no answer changes.",
    "own_prompt": "Send each row's messages as they are, and rate the reply afterwards.",
    "confidence_scale": "percent, 0-100, 0-9, 1-10 or words.",
    "push_to_hub": "Upload the adapter when the run ends, to --hub_model_id.",
}
_COMMON = {
    "data": "train_data eval_data unlabelled_data "
    "max_train_samples max_eval_samples question_column answer_column answer_separator "
    "response_column correct_column labels join skip_bad_rows",
    "asking and grading": "own_prompt system_prompt user_template max_new_tokens "
    "confidence_scale grader judge_model judge_url",
    "model": "model_name_or_path load_in_4bit lora_r preserve_answers",
    "training": "learning_rate num_train_epochs per_device_train_batch_size",
    "output": "output_dir overwrite_output_dir push_to_hub",
}


def describe_keys() -> str:
    """The common keys by topic, for `conftuner run --help`."""
    sections = [
        f"keys for {topic}:\n" + "\n".join(f"  --{key:<28}{_HELP[key]}" for key in keys.split())
        for topic, keys in _COMMON.items()
    ]
    return "\n\n".join(
        [*sections, "docs/keys.md has all of our keys. Those of TRL's SFTConfig and ModelConfig work too."]
    )
