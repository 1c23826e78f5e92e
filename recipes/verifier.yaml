# Finds the wrong sentence in another model's replies, from a log with sources.
# accelerate launch recipes/run.py recipes/verifier.yaml --train_data log.jsonl
# Hardware: any CPU, with 16 GB of memory.
# Licence: Apache-2.0. Not gated. It also downloads an NLI model of 0.6 GB, under the MIT licence.

# Model
model_name_or_path: ibm-granite/granite-4.0-350m

# Data. Each row is a conversation that ends in another model's reply, with `correct` and perhaps `wrong_spans`.
rated_parts: sentences
eval_share: 0.2
max_length: 8192

# Adapter
lora_r: 8
lora_alpha: 16
lora_dropout: 0.0
lora_layer_share: 0.5
lora_target_modules: all-linear

# Training. A reply has many sentences, so a few rows make a batch.
output_dir: runs/verifier
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 1
min_train_steps: 100
per_device_train_batch_size: 4
# Shuffled once, which keeps the replies to one prompt together, so that a batch reads it once.
shuffle_dataset: true
train_sampling_strategy: sequential
activation_checkpointing: false
frozen_cache_gb: 6
save_steps: 50
save_total_limit: 2
