#!/usr/bin/env bash
# The GPU example on Ascend NPUs: the launcher finds MindSpeed and imports it. Source CANN's set_env.sh first.
set -euo pipefail
: "${MINDSPEED:?set it to a MindSpeed checkout for core_r0.12.1}"
: "${TOKENIZER:?set it to the folder of a Hugging Face tokenizer}"
export PYTHONPATH=$MINDSPEED${PYTHONPATH:+:$PYTHONPATH}
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
export RECIPE=${RECIPE:-$(dirname "$0")/../configs/ascend.args}
export TOKENIZER_TYPE=PretrainedFromHF  # MindSpeed's name, and the only one for it that 2.1.0 takes

exec "$(dirname "$0")/launch_gpu.sh" --tokenizer-name-or-path "$TOKENIZER" "$@"
