#!/usr/bin/env bash
# The tests marked gpu, then a short benchmark on random weights of a real size (1.1B). Downloads nothing,
# and uses the Python on PATH. Flags go to benchmark.py, such as --peer FOLDER.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python -c 'import torch, sys; sys.exit(0 if torch.cuda.is_available() else "error: PyTorch finds no GPU.")'
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

workers=$(python -c 'import importlib.util as u; print("-n 3" if u.find_spec("xdist") else "")')
python -m pytest -q -m gpu $workers tests/test_gpu.py
python tests/real_size.py "$work"
python scripts/benchmark.py --model "$work/model" --even "$work/pairs.jsonl" --ragged "$work/pairs.jsonl" \
  --workloads even sft --steps 2 --lora_dim 0 --peer_micro_batches 8 "$@"
