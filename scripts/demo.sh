#!/usr/bin/env bash
# Installs, runs the three steps on the demo's data, and shows answers before and after PPO.
# Flags, such as --seed 1, go to all three steps.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
PATH="$PWD/.venv/bin:$PWD/.venv/Scripts:$PATH"

for step in step1_sft step2_reward step3_ppo; do
  python $step.py "$@"
  echo
done
python scripts/evaluate.py --best_of --samples 4
