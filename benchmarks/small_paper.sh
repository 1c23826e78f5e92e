#!/usr/bin/env bash
# The paper's experiments, cut down to SmolLM2 on a CPU.
#
#   benchmarks/small_paper.sh DATA RUN OUT [STEP...]
#
# DATA holds SET/test.jsonl for opentrivia and the five tasks, train.jsonl for opentrivia and hotpotqa, and
# gsm8k/graded_solutions.jsonl. RUN is a finished `smollm2` run on opentrivia. Results go under OUT. With no STEP, all are run.
set -euo pipefail
data=$1 run=$2 out=$3
shift 3

small=HuggingFaceTB/SmolLM2-135M-Instruct
medium=HuggingFaceTB/SmolLM2-360M-Instruct
large=HuggingFaceTB/SmolLM2-1.7B-Instruct

five=()
for task in hotpotqa gsm8k triviaqa strategyqa truthfulqa; do five+=("$task:$data/$task/test.jsonl"); done
# Every set keeps its task's columns and grader, and is asked for a short answer, as in training.
# data_seed gives every method the same sample, whatever seed RUN was trained with.
questions=(
  --eval_data "$data/opentrivia/test.jsonl" "${five[@]}"
  --max_eval_samples 50 --data_seed 42 --drop_overlap --max_new_tokens 64 --p_true false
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
  conftuner evaluate "$run" "${questions[@]}" --implicit_confidence --judge_model $large --grader auto \
    --max_eval_samples 15 --output_dir "$out/implicit"
}
ensemble() { conftuner run baselines/ensemble "${baseline[@]}" --output_dir "$out/ensemble"; }
lacie() {
  conftuner run baselines/lacie "${baseline[@]}" --max_train_samples 100 --num_samples 6 --sample_max_new_tokens 32 \
    --listener_model $medium --max_steps 16 --output_dir "$out/lacie"
}
sayself() {
  conftuner run baselines/sayself "${baseline[@]}" --max_train_samples 120 --num_samples 10 --sample_max_new_tokens 12 \
    --sampling_temperature 0.7 --strong_model $medium --strong_url null \
    --learning_rate 2e-3 --rl_questions 12 --max_new_tokens 128 --output_dir "$out/sayself"
}
black_box() {
  conftuner run black_box --train_data "gsm8k:$data/gsm8k/graded_solutions.jsonl" --max_train_samples 300 \
    --max_eval_samples 200 --p_true false --output_dir "$out/black-box"
}
self_correct() { conftuner self-correct "$run" "${questions[@]}" --output_dir "$out/revised"; }
cascade() {
  conftuner cascade "$run" --eval_data "$data/opentrivia/test.jsonl" --max_eval_samples 500 --strong_model $large \
    --output_dir "$out/routed"
}
judge() { python "$(dirname "$0")/judge_agreement.py" "$data/truthfulqa/test.jsonl" --questions 40 --judge_model $large; }
# The published recipe, with each task's own prompt, and the judge for HotpotQA and TruthfulQA.
published() {
  conftuner run paper/llama --model_name_or_path $small --dtype float32 --activation_checkpointing false \
    --train_data "hotpotqa:$data/hotpotqa/train.jsonl" --max_train_samples 32 --eval_data "${five[@]}" \
    --max_eval_samples 10 --p_true false --judge_model $large --judge_url null --output_dir "$out/published"
}
tables() { conftuner tables "$out"/{numbers,ensemble,lacie,sayself,words,implicit,black-box} --output "$out/tables"; }

[ $# -gt 0 ] || set -- numbers words implicit ensemble lacie sayself black_box self_correct cascade judge published tables
for step; do "$step"; done
