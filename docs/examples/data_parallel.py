"""Trains one model on all the nodes, with DistributedDataParallel, over as many nights as it takes.

oarnight submit --nodes 2 --ranks-per-node 4 --gpus 4 --max-attempts 5 data_parallel.py
"""

import os
from pathlib import Path

import torch
import torch.distributed as group
from torch.nn.parallel import DistributedDataParallel

EPOCHS, STEPS = 6, 10
STATE = Path(os.environ.get("OARNIGHT_CHECKPOINT_DIRECTORY", ".")) / "state.pt"


def batch(epoch, step, device):
    """Chance comes from the step and the rank, so a later night draws what the first would have."""
    chance = torch.Generator().manual_seed(hash((epoch, step, group.get_rank())) % 2**63)
    inputs = torch.randn(32, 8, generator=chance).to(device)
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def save(state, path):
    """By a rename, so that a job that dies meanwhile leaves the last one whole."""
    if group.get_rank() == 0:
        torch.save(state, draft := path.with_suffix(".draft"))
        draft.replace(path)
    group.barrier()


def train():
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    group.init_process_group("nccl" if has_gpu else "gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    done = 0
    if STATE.exists():
        state = torch.load(STATE, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["done"]

    for epoch in range(done, EPOCHS):
        # A new wrapper sums its first gradients in another order. With one for each epoch, resuming changes no digit.
        parallel = DistributedDataParallel(model)
        for step in range(STEPS):
            inputs, targets = batch(epoch, step, device)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(parallel(inputs), targets).backward()
            optimizer.step()
        del parallel
        save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": epoch + 1}, STATE)

    save(model.state_dict(), Path("weights.pt"))
    group.destroy_process_group()


if __name__ == "__main__":
    train()
