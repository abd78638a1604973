"""One fit over sharded files: torchrun --nproc-per-node 2 scripts/fit_shards.py shard0.npz shard1.npz ...

Each file holds arrays X and y. Rank r reads every file whose position leaves remainder r.
"""

import os
import sys
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from torch_logcost import fit

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(minutes=5))

paths = sys.argv[1:]
if len(paths) < dist.get_world_size():
    sys.exit(f"{dist.get_world_size()} ranks need at least as many files, but got {len(paths)}")
shards = [np.load(path) for path in paths[dist.get_rank() :: dist.get_world_size()]]
X, y = (np.concatenate([shard[name] for shard in shards]) for name in ("X", "y"))

result = fit(X, y, device=device, group=dist.group.WORLD)
if dist.get_rank() == 0:
    print(result)
dist.destroy_process_group()
