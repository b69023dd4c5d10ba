#!/bin/sh
# Supervised training, then RL on a mixture, then an evaluation, with pictures and without.
# It is sized for a CPU. From the repository's root:
#
#     examples/recipes/pipeline/run.sh [OUTPUT [MODEL]]
#
# On Slurm, write `submit --wait` for `run`, and add `--submit` to `evaluate`.
set -e
here=examples/recipes/pipeline
output=${1:-runs/pipeline}
model=${2:-HuggingFaceTB/SmolVLM-256M-Instruct}

rankshift run $here/supervised.yaml "output=$output/supervised" "model.name=$model"
rankshift run $here/mixture.yaml "output=$output/mixture" "model.name=$model" \
    "checkpoint.start_from=$output/supervised"
rankshift evaluate $here/mixture.yaml "output=$output/evaluation" "model.name=$output/mixture/model"
