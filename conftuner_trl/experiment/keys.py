"""The names of a recipe's keys, known without importing torch, and the help on those that people use most."""

from dataclasses import fields

from conftuner_trl.experiment.baseline_config import BaselineConfig
from conftuner_trl.experiment.run_config import RunConfig

# The fields of `ConfTunerConfig` and of TRL's `ModelConfig`. A test holds this list to those classes.
_TRAINER_AND_MODEL_KEYS = """
accelerator_config activation_checkpointing activation_checkpointing_kwargs activation_offloading adam_beta1 adam_beta2
adam_epsilon answer_kl_weight answer_loss_weight assistant_only_loss attn_implementation auto_find_batch_size
average_tokens_across_devices batch_eval_metrics bf16 bf16_full_eval bnb_4bit_quant_storage bnb_4bit_quant_type
chat_template_path completion_only_loss confidence_scale data_seed dataloader_drop_last dataloader_in_order
dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory
dataloader_prefetch_factor dataset_kwargs dataset_num_proc dataset_text_field ddp_backend ddp_broadcast_buffers
ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug deepspeed disable_tqdm do_eval
do_predict do_train dtype enable_jit_checkpoint eos_token eval_accumulation_steps eval_delay eval_do_concat_batches
eval_on_start eval_packing eval_steps eval_strategy eval_use_gather_object fast_paths format_weight fp16 fp16_full_eval
frozen_cache_gb fsdp fsdp_config full_determinism gradient_accumulation_steps gradient_checkpointing
gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy
hub_token ignore_data_skip include_for_metrics include_num_input_tokens_seen label_names label_smoothing_factor
learning_rate length_column_name liger_kernel_config load_best_model_at_end load_in_4bit load_in_8bit local_rank
log_level log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_steps logging_strategy
lora_alpha lora_dropout lora_modules_to_save lora_r lora_target_modules lora_target_parameters lora_task_type loss_type
lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_length max_steps metric_for_best_model model_init_kwargs
model_name_or_path model_revision neftune_noise_alpha num_train_epochs optim optim_args optim_target_modules output_dir
packing packing_strategy pad_to_multiple_of pad_token padding_free parallelism_config per_device_eval_batch_size
per_device_train_batch_size prediction_loss_only preserve_answers probe_init project push_to_hub remove_unused_columns
report_to restore_callback_states_from_checkpoint resume_from_checkpoint router_aux_loss_coef run_name save_on_each_node
save_only_model save_steps save_strategy save_total_limit seed shuffle_dataset skip_memory_metrics teacher_weight tf32
torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id trackio_space_id
trackio_static_space_id train_sampling_strategy truncation_mode trust_remote_code use_bnb_nested_quant use_cache use_cpu
use_dora use_liger_kernel use_peft use_rslora warmup_steps weight_decay
fit_calibrated min_train_steps own_prompt rated_parts
"""
_OWN_HELP = {key.name: key.metadata["help"] for kind in (RunConfig, BaselineConfig) for key in fields(kind)}
KEYS = {"env", *_OWN_HELP, *_TRAINER_AND_MODEL_KEYS.split()}

_HELP = _OWN_HELP | {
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
    return "\n\n".join([*sections, "docs/recipes.md has every key. Those of TRL's SFTConfig and ModelConfig work too."])
