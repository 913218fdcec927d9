"""Resume several jobs of one tool on 3 ranks, importing it only once.

python resume_all.py {hf_trainer,lightning_fit} PORT VARIANT SAMPLE CHECKPOINT LAYERS ...
"""

import importlib
import sys
from pathlib import Path

import common

tool = importlib.import_module(sys.argv[1])
jobs = [sys.argv[at : at + 4] for at in range(3, len(sys.argv), 4)]
for index, (variant, sample, checkpoint, layers) in enumerate(jobs):
    flags = ["--ranks", "1" if variant == "ckpt" else "3", "--layers", layers]
    flags += ["--port", str(int(sys.argv[2]) + index)]
    args = common.parser("", [variant]).parse_args(["resume", variant, sample, checkpoint, *flags])
    lora = Path(sample).parent.name == "peft"
    vars(args).update(lora=lora, optim="adamw_torch", no_gather=False, ds_optimizer=None)
    common.launch(args, tool.work, group=variant != "ckpt")
