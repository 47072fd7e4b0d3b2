#!/bin/bash
# Takes Python's place, and gives the first node alone a GPU that works.
if [[ $SLURMD_NODENAME == node1 && $2 != --cfg ]]; then
    exec "$REAL_PYTHON" -m tests.gpu.stand_in train "${@:2}"
fi
CUDA_VISIBLE_DEVICES='' exec "$REAL_PYTHON" "$@"
