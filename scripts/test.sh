#!/usr/bin/env bash
# Runs ruff, mypy and pytest. Further arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install -r tests/requirements.txt
python -m ruff check .
python -m ruff format --check .
python -m mypy
python -m pytest "$@"
