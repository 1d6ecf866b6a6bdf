#!/usr/bin/env bash
# Runs every test that needs AITER's source, which AITER_DIR names. Arguments go to pytest.
# AITER keeps its device and its source from import, so each pair takes a run of its own.
set -euo pipefail
AITER_DIR=$(realpath "${AITER_DIR:?must name a checkout of AITER}")
cd "$(dirname "$0")/../../../.."
tests=tests/kernels/backends/aiter

pytest "$@" $tests tests/kernels/aiter_patch tests/tuner/bench/test_tables.py
PRETEND_CU_NUM=304 pytest "$@" $tests/test_drift.py -k gfx942

# Only e4048607, which has the opus kernels, can be changed to behave as later commits do.
if [ -d "$AITER_DIR/aiter/ops/opus" ]; then
    later=$(mktemp -d)
    trap 'rm -rf "$later"' EXIT
    python -m tests.kernels.backends.aiter.later "$later"
    AITER_DIR=$later
    pytest "$@" $tests/test_{clamp,drift,runner}.py tests/kernels/aiter_patch
    PRETEND_CU_NUM=304 pytest "$@" $tests/test_{clamp,drift}.py -k "gfx942 or static_scales"
fi
