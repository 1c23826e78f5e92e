# SmolLM3-3B, which is Apache-2.0 and ungated, in QLoRA, trained on the general mixture.
# accelerate launch recipes/run.py recipes/smollm3.yaml
# Hardware: one GPU with 12 GB, by estimate. It has run on a CPU, on 500 questions of HotpotQA alone.
# Licence: Apache-2.0. Not gated.
# The settings were chosen on SmolLM2-135M and granite-4.0-350m.

# Model
model_name_or_path: HuggingFaceTB/SmolLM3-3B
load_in_4bit: true
bnb_4bit_quant_type: nf4
use_bnb_nested_quant: true
chat_template_kwargs: {enable_thinking: false}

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
output_dir: runs/smollm3
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 2
per_device_train_batch_size: 16
activation_checkpointing: true
save_steps: 50
save_total_limit: 2
