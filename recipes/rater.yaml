# A confidence for your application's replies, which leaves its prompt and replies as they are.
# accelerate launch recipes/run.py recipes/rater.yaml --train_data chats.jsonl
# Hardware: any CPU, with 12 GB of memory.
# Licence: Apache-2.0. Not gated.

# Model
model_name_or_path: ibm-granite/granite-4.0-350m

# Data. Each row's messages reach the model as they are, and the adapter only rates the reply.
own_prompt: true
eval_share: 0.2

# Adapter
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_layer_share: 0.4
lora_target_modules: all-linear

# Training. A small file gets more epochs, until it has had min_train_steps.
output_dir: runs/rater
learning_rate: 1.5e-3
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 1
min_train_steps: 125
per_device_train_batch_size: 16
save_steps: 50
save_total_limit: 2
