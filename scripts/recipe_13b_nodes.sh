#!/usr/bin/env bash
# A 13B actor and a 7B critic under ZeRO-3, on 4 nodes of 8 GPUs with 80 GB each. NOT YET RUN on that hardware.
# docs/scaling.md works out the memory. All nodes must see this folder at the same path.
#   scripts/recipe_13b_nodes.sh HOSTFILE [flags for all three steps]
set -euo pipefail
launch=(deepspeed --hostfile "$(realpath "${1:?give a hostfile, with lines such as: node1 slots=8}")")
shift
cd "$(dirname "$0")/.."
out=output/13b
shared=(--data_path HuggingFaceH4/ultrafeedback_binarized::train_prefs --data_split 2,4,4 "$@")

"${launch[@]}" step1_sft.py --model_name_or_path allenai/OLMo-2-1124-13B --output_dir $out/sft \
  --zero_stage 3 --gradient_checkpointing --per_device_train_batch_size 4 "${shared[@]}"
"${launch[@]}" step2_reward.py --model_name_or_path allenai/OLMo-2-1124-7B --output_dir $out/reward \
  --zero_stage 3 --gradient_checkpointing --per_device_train_batch_size 4 "${shared[@]}"
"${launch[@]}" step3_ppo.py --actor_model_name_or_path $out/sft --reward_model_name_or_path $out/reward \
  --output_dir $out/ppo --actor_zero_stage 3 --critic_zero_stage 3 \
  --actor_gradient_checkpointing --critic_gradient_checkpointing \
  --per_device_generation_batch_size 8 --max_answer_seq_len 512 "${shared[@]}"
