# One model that states its confidence under any prompt, trained on a mixture of tasks.
# accelerate launch recipes/run.py recipes/general.yaml
# Hardware: one GPU with 12 GB, by estimate. It has run on a CPU, with granite-4.0-350m and sets in files.
# Licence: Apache-2.0. Not gated. Each dataset has a licence of its own.

# Model
model_name_or_path: HuggingFaceTB/SmolLM3-3B
load_in_4bit: true
bnb_4bit_quant_type: nf4
use_bnb_nested_quant: true
chat_template_kwargs: {enable_thinking: false}

# Data. `general` is the built-in mixture of tasks, which docs/recipes.md lists.
train_data: general
eval_data:
  - triviaqa
  - gsm8k
  - {path: allenai/ai2_arc, name: ARC-Challenge, split: test}
  # Tasks that it is not trained on
  - strategyqa
  - truthfulqa
  - {path: cais/mmlu, name: all, split: test, answer_format: index0}
max_eval_samples: 500
drop_overlap: true

# Prompts. The model is saved and evaluated with no system message.
system_prompt: none
varied_prompt_share: 0.2

# Adapter
lora_r: 20
lora_alpha: 40
lora_dropout: 0.0
lora_layer_share: 0.4
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

# Training
output_dir: runs/general
warmup_steps: 8
adam_beta2: 0.99
num_train_epochs: 2
per_device_train_batch_size: 16
activation_checkpointing: false
save_steps: 50
save_total_limit: 2
