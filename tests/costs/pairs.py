"""One rank of a SigLIP loss and of a head under FSDP2, each checked against the whole batch's textbook formula."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from reference import assert_near, torch_logistic
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import all_gather

from torch_logcost import LabelIds, LogisticUnit, logistic_cost

dist.init_process_group("gloo")
torch.manual_seed(0)
rank, ranks, batch = dist.get_rank(), dist.get_world_size(), 600
mine = torch.arange(batch).chunk(ranks)[rank]
images, texts = F.normalize(torch.randn(2, batch, 16, dtype=torch.float64), dim=2)
leaves = [x.clone().requires_grad_() for x in (images, texts, torch.tensor(2.3).double(), torch.tensor(-10.0).double())]
images, texts, log_t, b = leaves

signs = 2 * torch.eye(batch) - 1
expected = -F.logsigmoid(signs * (log_t.exp() * images @ texts.T + b)).sum() / batch
all_texts = torch.cat(all_gather(texts[mine]))
loss = logistic_cost(images[mine] * log_t.exp(), LabelIds(mine), all_texts, b, reduction="sum") / len(mine)
pairs = zip([loss, *torch.autograd.grad(loss, leaves)], [expected, *torch.autograd.grad(expected, leaves)], strict=True)
for ours, theirs in pairs:
    total = ours.detach().clone()
    dist.all_reduce(total)
    assert_near(total / ranks, theirs, 1e-12)

for labels in (1, 300):
    unit, X, y = LogisticUnit(16, labels).double(), images.detach(), torch.rand(batch, labels)
    (expected,) = torch.autograd.grad(torch_logistic(X, y, unit.weight, unit.bias), unit.weight)
    fully_shard(unit, mesh=init_device_mesh("cpu", (ranks,)))
    unit(X[mine], y[mine]).backward()
    assert_near(unit.weight.grad.full_tensor(), expected, 1e-12)
print("agrees", flush=True)
dist.barrier()
# FSDP2 keeps gloo's threads alive past destroy_process_group, and one that frees a tensor while Python shuts down
# aborts the process (pytorch/pytorch#190489). So leave without a shutdown.
os._exit(0)
