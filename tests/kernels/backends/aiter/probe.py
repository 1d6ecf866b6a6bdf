"""What AITER's dispatcher makes of each row of a table, found without moetune's help.

`probe` asks in a new process, since AITER takes its device from import.
"""

import csv
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[4]
_SIZES = ("token", "model_dim", "inter_dim", "expert", "topk")
_NAME_KEYWORDS = ("kernelName", "kernelName1", "kernelName2")


def probe(questions, cu_num=256, **variables):
    """For each (table, table of shapes), what is launched for the shapes on this device."""
    answer = subprocess.run(
        [sys.executable, "-m", "tests.kernels.backends.aiter.probe"],
        input=json.dumps([[str(path) for path in question] for question in questions]),
        env={**os.environ, "PRETEND_CU_NUM": str(cu_num), **variables},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert answer.returncode == 0, answer.stderr
    return json.loads(answer.stdout.splitlines()[-1])


def read_cells(path, cu_num=None):
    with Path(path).open(newline="") as file:
        return [row for row in csv.DictReader(file) if cu_num in (None, int(row["cu_num"]))]


def is_used_as_written(row, launch):
    if not launch["found_row"] or launch["block_m"] != int(row["block_m"]):
        return False
    if row["run_1stage"] == "1":
        flags = [
            launch["stages"][0]["keywords"].get(name, row[name]) for name in ("xbf16", "flat")
        ]
        same_flags = [str(int(flag == "True")) if flag.isalpha() else flag for flag in flags]
        return launch["names"] == [row["kernelName1"]] and same_flags == [
            row["xbf16"],
            row["flat"],
        ]
    # CK-tile's launcher takes no name, so the row holds only a label.
    wanted = [None if "cktile" in row[name] else row[name] for name in _NAME_KEYWORDS[1:]]
    return launch["names"] == wanted and launch["ksplit"] == int(row["ksplit"])


def _launch(fmoe, row, log):
    import torch

    def value(column):
        owner, _, member = row[column].partition(".")
        return getattr(torch if owner == "torch" else getattr(fmoe, owner), member)

    token, *sizes = (int(row[name]) for name in _SIZES)
    types = map(value, ("dtype", "q_dtype_a", "q_dtype_w", "q_type"))
    gated, weighted = (row[name] == "1" for name in ("use_g1u1", "doweight_stage1"))
    fmoe.get_2stage_cfgs.cache_clear()
    log.clear()
    metadata = fmoe.get_2stage_cfgs(
        fmoe.get_padded_M(token), *sizes, *types, gated, value("act_type"), weighted, 0, 0, True
    )
    stages = [stage for stage in (metadata.stage1, metadata.stage2) if stage]
    return {
        "found_row": not any("stage default for" in line for line in log),
        "block_m": int(metadata.block_m),
        "ksplit": int(metadata.ksplit),
        "names": [next(filter(None, map(s.keywords.get, _NAME_KEYWORDS)), None) for s in stages],
        "stages": [
            {"launcher": s.func.__name__, "keywords": {k: str(v) for k, v in s.keywords.items()}}
            for s in stages
        ],
    }


def _answer(questions):
    from tests.kernels.backends.aiter.machine import CU_NUM, rocm_machine

    log, handler = [], logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    with rocm_machine() as fmoe:
        logging.getLogger("aiter").handlers = [handler]
        logging.getLogger("aiter").setLevel(logging.INFO)
        for table, shapes in questions:
            os.environ["AITER_CONFIG_FMOE"] = table
            fmoe.AITER_CONFIGS.get_config_file.cache_clear()
            fmoe.cfg_2stages = None
            yield [_launch(fmoe, row, log) for row in read_cells(shapes, CU_NUM)]


if __name__ == "__main__":
    print(json.dumps(list(_answer(json.load(sys.stdin)))))
