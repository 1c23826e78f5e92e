#!/usr/bin/env bash
# The paper's experiments, cut down to SmolLM2 on a CPU. docs/results.md has the figures.
#
#   benchmarks/small_paper.sh DATA RUN OUT [STEP...]
#
# DATA holds opentrivia/train.jsonl and SET/test.jsonl for each set below. RUN is a finished `smollm2` run on that
# training file. Results go under OUT. With no STEP, all are run.
set -euo pipefail
data=$1 run=$2 out=$3
shift 3

small=HuggingFaceTB/SmolLM2-135M-Instruct
medium=HuggingFaceTB/SmolLM2-360M-Instruct
large=HuggingFaceTB/SmolLM2-1.7B-Instruct

# Every set keeps its task's columns and grader, and is asked for a short answer, as in training.
questions=(
  --eval_data "$data/opentrivia/test.jsonl"
  {hotpotqa:"$data"/hotpotqa,gsm8k:"$data"/gsm8k,triviaqa:"$data"/triviaqa}/test.jsonl
  {strategyqa:"$data"/strategyqa,truthfulqa:"$data"/truthfulqa}/test.jsonl
  --max_eval_samples 100 --drop_overlap --max_new_tokens 64 --p_true false
  --system_prompt "Answer the question in a few words."
  --examples '[{"question": "Which gas do plants take in to make sugar?", "answer": "Carbon dioxide", "confidence": 0.95},
               {"question": "Who composed the opera Rusalka?", "answer": "Antonin Dvorak", "confidence": 0.7}]'
)
baseline=(
  "${questions[@]}" --train_data "$data/opentrivia/train.jsonl" --judge_model null --judge_url null
  --model_name_or_path $small --dtype float32 --load_in_4bit false
  --activation_checkpointing false --per_device_train_batch_size 4 --gradient_accumulation_steps 1
)

numbers() { conftuner evaluate "$run" "${questions[@]}" --output_dir "$out/numbers"; }
words() { conftuner evaluate "$run" "${questions[@]}" --confidence_scale words --output_dir "$out/words"; }
implicit() {
  conftuner evaluate "$run" "${questions[@]}" --implicit_confidence --judge_model $medium --grader auto \
    --max_eval_samples 50 --output_dir "$out/implicit"
}
ensemble() { conftuner run baselines/ensemble "${baseline[@]}" --output_dir "$out/ensemble"; }
lacie() {
  conftuner run baselines/lacie "${baseline[@]}" --max_train_samples 100 --num_samples 6 --sample_max_new_tokens 32 \
    --listener_model $medium --max_steps 16 --output_dir "$out/lacie"
}
sayself() {
  conftuner run baselines/sayself "${baseline[@]}" --max_train_samples 120 --num_samples 10 --sample_max_new_tokens 12 \
    --sampling_temperature 0.7 --strong_model $medium --strong_url null --learning_rate 2e-3 --rl_questions 12 \
    --max_new_tokens 128 --output_dir "$out/sayself"
}
black_box() {
  conftuner run black_box --train_data "gsm8k:$data/gsm8k/graded_solutions.jsonl" --max_train_samples 300 \
    --max_eval_samples 200 --p_true false --output_dir "$out/black-box"
}
self_correct() { conftuner self-correct "$run" "${questions[@]}" --output_dir "$out/revised"; }
cascade() {
  conftuner cascade "$run" --eval_data "$data/opentrivia/test.jsonl" --max_eval_samples 200 --strong_model $large \
    --output_dir "$out/routed"
}
tables() { conftuner tables "$out"/{numbers,ensemble,lacie,sayself,words,implicit,black-box} --output "$out/tables"; }

[ $# -gt 0 ] || set -- numbers words implicit ensemble lacie sayself black_box self_correct cascade tables
for step; do "$step"; done
