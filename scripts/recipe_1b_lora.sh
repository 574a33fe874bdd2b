#!/usr/bin/env bash
# A 1B model with LoRA on one 15 GB GPU, such as a T4. NOT YET RUN on that hardware.
# docs/scaling.md works out the memory. Flags, such as --dry_run, go to all three steps.
set -euo pipefail
cd "$(dirname "$0")/.."
out=output/1b
shared=(--data_path HuggingFaceH4/ultrafeedback_binarized::train_prefs --data_split 2,4,4 --micro_batch_tokens 1024 "$@")

python step1_sft.py --model_name_or_path allenai/OLMo-2-0425-1B --output_dir $out/sft \
  --lora_dim 16 --gradient_checkpointing "${shared[@]}"
python step2_reward.py --model_name_or_path $out/sft --output_dir $out/reward \
  --lora_dim 16 --gradient_checkpointing "${shared[@]}"
python step3_ppo.py --actor_model_name_or_path $out/sft --reward_model_name_or_path $out/reward --output_dir $out/ppo \
  --actor_lora_dim 16 --critic_lora_dim 16 --actor_gradient_checkpointing --critic_gradient_checkpointing \
  --max_answer_seq_len 512 "${shared[@]}"
