#!/usr/bin/env bash
# Installs, then runs ruff, mypy and the tests. With --quick, leaves out the tests marked slow.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
PATH="$PWD/.venv/bin:$PWD/.venv/Scripts:$PATH"

if [ "${1:-}" = --quick ]; then
  shift
  set -- -m "not slow" "$@"
fi
ruff check .
ruff format --check .
mypy
pytest -q -n 2 --dist loadgroup "$@"
