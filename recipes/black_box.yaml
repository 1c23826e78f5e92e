# A small model that rates another model's graded replies.
# accelerate launch recipes/run.py recipes/black_box.yaml --train_data graded_replies.jsonl
# Hardware: any CPU, with 8 GB of memory.
# Licence: Apache-2.0. Not gated.

# Model
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

# Data
# Give a log of another model's replies, or questions and that model: answerer_model and answerer_url.
black_box: true
preserve_answers: true
eval_share: 0.2

# Adapter
lora_r: 20
lora_alpha: 40
lora_dropout: 0.0
lora_layer_share: 0.4
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

# Training
output_dir: runs/black_box
learning_rate: 1.5e-3
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 2
per_device_train_batch_size: 16
activation_checkpointing: false
save_steps: 50
save_total_limit: 2
