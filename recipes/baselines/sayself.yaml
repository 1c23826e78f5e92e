# The paper's SaySelf baseline, which trains on reflections and then by RL.
# accelerate launch recipes/run.py recipes/baselines/sayself.yaml
# Hardware: one GPU with 40 GB, by estimate alone. Neither added up nor run on one.
# Licence: Llama 3.1 Community License. Gated: accept it on the model's page, then run `hf auth login`.
# It needs the `baselines` extra. docs/paper/guide.md lists the deviations.
method: sayself

# Model
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16

# Data
train_data: hotpotqa
eval_data: [hotpotqa, gsm8k, triviaqa, strategyqa, truthfulqa]
max_train_samples: 8000
max_eval_samples: 1000
drop_overlap: true
task_prompts: true

# The judge grades HotpotQA and TruthfulQA, with the key in OPENAI_API_KEY.
judge_model: gpt-4o
judge_url: https://api.openai.com/v1

# Targets. The strong model writes the reflections.
confidence_scale: "1-10"
num_samples: 100
sampling_temperature: 1.2
cluster_threshold: 0.9
max_new_tokens: 448
sample_max_new_tokens: 96
strong_model: gpt-4o
strong_url: https://api.openai.com/v1

# Adapter
lora_r: 64
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]

# SFT. The global batch is 128: with more GPUs, divide gradient_accumulation_steps by their number.
output_dir: runs/sayself
learning_rate: 7.0e-5
num_train_epochs: 3
per_device_train_batch_size: 4
gradient_accumulation_steps: 32
save_steps: 50
save_total_limit: 2

# RL
rl_questions: 3000
rl_learning_rate: 1.0e-5
