#!/usr/bin/env bash
# The GPU example on Ascend NPUs: the launcher finds MindSpeed and imports it. Source CANN's set_env.sh first.
set -euo pipefail
: "${MINDSPEED:?set it to a MindSpeed checkout for core_r0.12.1}"
export PYTHONPATH=$MINDSPEED${PYTHONPATH:+:$PYTHONPATH}
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export RECIPE=${RECIPE:-$(dirname "$0")/../configs/ascend.args}

exec "$(dirname "$0")/launch_gpu.sh" "$@"
