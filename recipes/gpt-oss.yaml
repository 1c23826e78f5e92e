# gpt-oss-20b in LoRA, with brief reasoning, trained on the general mixture.
# accelerate launch recipes/run.py recipes/gpt-oss.yaml
# Hardware: one GPU with 80 GB, by estimate alone. It has run only on a tiny random model of this architecture.
# Licence: Apache-2.0; check the model's page.
# Its experts are in MXFP4, which has no backward pass. They are expanded to 16 bits, about 42 GB, so NF4 is off.

# Model
model_name_or_path: openai/gpt-oss-20b

# Reasoning. The confidence ends the final channel. A reply cut off in the analysis channel is left ungraded.
chat_template_kwargs: {reasoning_effort: low}
max_new_tokens: 1024

# Data. `general` is the built-in mixture of tasks, which docs/recipes.md lists.
train_data: general
eval_data: [hotpotqa, gsm8k, triviaqa, strategyqa, truthfulqa]
max_train_samples: 2000
max_eval_samples: 1000
drop_overlap: true
varied_prompt_share: 0.2

# Adapter
lora_r: 20
lora_alpha: 40
lora_dropout: 0.0
lora_layer_share: 0.4
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]  # its MLPs are all experts

# Training
output_dir: runs/gpt-oss
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 2
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
activation_checkpointing: true
save_steps: 50
save_total_limit: 2
