# The paper's Ensemble baseline, which averages sampled confidences.
# accelerate launch recipes/run.py recipes/baselines/ensemble.yaml
# Hardware: one GPU with 40 GB, by estimate alone. Neither added up nor run on one.
# Licence: Llama 3.1 Community License. Gated: accept it on the model's page, then run `hf auth login`.
# Nothing is trained: train_data only fits `constant` and `logprob`. docs/paper/guide.md lists the deviations.
method: ensemble

# Model
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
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

# Sampling
num_samples: 3
sampling_temperature: 1.0
sampling_top_k: 50

output_dir: runs/ensemble
