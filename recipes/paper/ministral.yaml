# The paper's own loss and protocol, on Ministral-8B.
# accelerate launch recipes/run.py recipes/paper/ministral.yaml
# Hardware: one GPU with 40 GB, by estimate alone. Neither added up nor run on one.
# Licence: Mistral Research License, for research only. If the Hub asks you to accept it, also run `hf auth login`.
# The published settings. docs/paper/guide.md lists where a run differs from the paper's.

# Model
model_name_or_path: mistralai/Ministral-8B-Instruct-2410
dtype: bfloat16

# Data
train_data: hotpotqa
eval_data: [hotpotqa, gsm8k, triviaqa, strategyqa, truthfulqa]
max_train_samples: 2000
max_eval_samples: 1000
drop_overlap: true
task_prompts: true

# The judge grades HotpotQA and TruthfulQA, with the key in OPENAI_API_KEY.
judge_model: gpt-4o
judge_url: https://api.openai.com/v1

# `conftuner self-correct` asks the model to think again, as the paper does.
self_correction: revise

# Adapter
lora_r: 8
lora_alpha: 32
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]

# Loss
confidence_scale: "0-9"
answer_loss_weight: 0.0
teacher_weight: 0.0
format_weight: 0.0
answer_kl_weight: 0.0

# Training. The global batch is 16: with more GPUs, divide gradient_accumulation_steps by their number.
output_dir: runs/paper-ministral
learning_rate: 3.0e-5
num_train_epochs: 2
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
save_steps: 50
save_total_limit: 2
