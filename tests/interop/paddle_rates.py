"""Prints the rates that PaddleFormers' Trainer gives each schedule, for arguments in JSON."""

import json
import sys
from types import SimpleNamespace

from paddleformers.trainer import Trainer

DEFAULTS = {"warmup_steps": 0, "num_cycles": 0.5, "lr_end": 0, "power": 1, "freeze_training": False}


def rates(name):
    args = SimpleNamespace(**DEFAULTS, **json.loads(sys.argv[1]), lr_scheduler_type=name)
    trainer = SimpleNamespace(args=args, lr_scheduler=None)
    scheduler = Trainer.create_scheduler(trainer, args.max_steps)
    for _ in range(args.max_steps):
        yield scheduler.get_lr()
        scheduler.step()


names = ["linear", "cosine", "constant", "constant_with_warmup"]
print(json.dumps({name: list(rates(name)) for name in names}))
