"""One process of a launch. It runs several jobs, since starting a process takes longer than they do."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

import surgery
from surgery.training import distributed, loop

step, held = loop.Loop._step, {}


def watched_step(self, index, share):
    if index == stop_at:
        raise KeyboardInterrupt
    weights = {"student": self._student, "teacher": self._teacher.base}
    for role, model in weights.items():
        own = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in model.parameters())
        held[role] = own / sum(w.numel() for w in model.parameters())
    theirs = {w.data_ptr() for w in self._teacher.base.parameters()}
    held["shared"] = not self._distributed.sharded and any(
        w.data_ptr() in theirs for w in self._student.parameters()
    )
    return step(self, index, share)


torch.set_num_threads(1)
loop.Loop._step = watched_step
for job in json.loads(sys.argv[1]):
    stop_at, sharded = job.pop("stop_at", None), job.pop("sharded", False)
    # Users are refused FSDP on a CPU. torch's fully_shard itself runs there.
    distributed.sharding_wanted = lambda _, sharded=sharded: sharded
    with suppress(KeyboardInterrupt):
        result = surgery.uptrain(**job)
        if torch.distributed.get_rank() == 0:
            Path(f"{job['output']}.json").write_text(json.dumps(asdict(result) | {"held": held}))
    torch.distributed.barrier()
