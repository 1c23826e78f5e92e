# Qwen3-4B in QLoRA, trained on the general mixture.
# accelerate launch recipes/run.py recipes/qwen3.yaml
# Hardware: one GPU with 16 GB, by estimate alone. Neither added up nor run on one.
# Licence: Apache-2.0; check the model's page.
# The settings were chosen on SmolLM2-135M and granite-4.0-350m.

# Model
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
load_in_4bit: true
bnb_4bit_quant_type: nf4
use_bnb_nested_quant: true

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
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

# Training
output_dir: runs/qwen3
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 2
per_device_train_batch_size: 16
activation_checkpointing: true
save_steps: 50
save_total_limit: 2
