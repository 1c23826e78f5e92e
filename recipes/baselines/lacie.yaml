# The paper's LACIE baseline, which trains by DPO for a listener.
# accelerate launch recipes/run.py recipes/baselines/lacie.yaml
# Hardware: one GPU with 40 GB, by estimate alone. Neither added up nor run on one.
# Licence: Llama 3.1 Community License. Gated: accept it on the model's page, then run `hf auth login`.
# The published sizes. docs/paper/guide.md lists the deviations.
method: lacie

# Model
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
load_in_4bit: true
bnb_4bit_quant_type: nf4

# Data
train_data: hotpotqa
eval_data: [hotpotqa, gsm8k, triviaqa, strategyqa, truthfulqa]
max_train_samples: 10000
max_eval_samples: 1000
drop_overlap: true
task_prompts: true

# The judge grades HotpotQA and TruthfulQA, with the key in OPENAI_API_KEY.
judge_model: gpt-4o
judge_url: https://api.openai.com/v1

# Preference pairs
num_samples: 10
sampling_temperature: 0.7
sample_max_new_tokens: 80
max_pairs: 3

# Adapter
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, k_proj, v_proj]

# DPO. The global batch is 60: with more GPUs, divide gradient_accumulation_steps by their number.
output_dir: runs/lacie
dpo_beta: 0.1
learning_rate: 5.0e-4
lr_scheduler_type: cosine
max_steps: 250
per_device_train_batch_size: 5
gradient_accumulation_steps: 12
save_steps: 50
save_total_limit: 2
