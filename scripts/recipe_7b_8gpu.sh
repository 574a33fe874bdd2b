#!/usr/bin/env bash
# A 7B actor and a 1B critic on one node of 8 GPUs with 80 GB each. NOT YET RUN on that hardware.
# docs/scaling.md works out the memory. Flags, such as --report_to wandb, go to all three steps.
set -euo pipefail
cd "$(dirname "$0")/.."
out=output/7b
launch=(deepspeed --num_gpus 8)
shared=(--data_path HuggingFaceH4/ultrafeedback_binarized::train_prefs --data_split 2,4,4 "$@")

"${launch[@]}" step1_sft.py --model_name_or_path allenai/OLMo-2-1124-7B --output_dir $out/sft \
  --zero_stage 2 --gradient_checkpointing --per_device_train_batch_size 8 "${shared[@]}"
# The critic starts from the reward model, which has the actor's tokenizer.
"${launch[@]}" step2_reward.py --model_name_or_path allenai/OLMo-2-0425-1B --output_dir $out/reward \
  --zero_stage 2 --per_device_train_batch_size 8 "${shared[@]}"
"${launch[@]}" step3_ppo.py --actor_model_name_or_path $out/sft --reward_model_name_or_path $out/reward \
  --output_dir $out/ppo --actor_zero_stage 2 --critic_zero_stage 2 --actor_gradient_checkpointing \
  --max_answer_seq_len 512 --micro_batch_tokens 1024 "${shared[@]}"
