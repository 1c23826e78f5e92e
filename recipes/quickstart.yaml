# A demonstration on built-in questions, on a CPU.
# accelerate launch recipes/run.py recipes/quickstart.yaml
# Hardware: two CPU cores, with 8 GB of memory. A demonstration on built-in questions.
# Licence: Apache-2.0. Not gated.

# Model
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

# Data
train_data: quickstart
eval_data: quickstart
max_train_samples: 256
varied_prompt_share: 0.2

# Adapter
lora_r: 20
lora_alpha: 40
lora_dropout: 0.0
lora_layer_share: 0.4
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

# Training
output_dir: runs/quickstart
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 2
per_device_train_batch_size: 16
activation_checkpointing: false
save_steps: 50
save_total_limit: 2
