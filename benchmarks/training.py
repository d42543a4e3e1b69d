"""Whole steps of training beside PyTorch's: forward, backward and the optimiser's update (Linux).

    python benchmarks/training.py [resnet18] [transformer] [fit]

Both start from the same weights, and their first losses must agree. PyTorch gets its fused
optimiser, and for resnet18 the quicker of its two layouts. Each ratio is our speed divided by the
yardstick's, so higher is better.
"""

import os
import sys
import threading

import numpy as np
import peers
from harness import QUICK, THREADS, Contest, fastest, head, row

import layerbook as lb
from layerbook.engines.cpu import target

BATCH, SIDE = (2, 64) if QUICK else (16, 224)
WORDS, TOKENS, WIDTH, HEADS, BLOCKS = 1000, 128, 256, 4, 1 if QUICK else 4
LEARNING_RATE = 1e-5  # low, so that one batch seen over and over leaves gradients of a usual size
LOSSES = 3


def transformer():
    import torch
    from torch import nn

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(WORDS, WIDTH)
            self.places = nn.Parameter(torch.randn(TOKENS, WIDTH))
            options = {"activation": "gelu", "batch_first": True, "norm_first": True}
            self.blocks = nn.Sequential(
                *(
                    nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, **options)
                    for _ in range(BLOCKS)
                )
            )
            self.norm, self.classify = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BATCH)

        def forward(self, ids):
            return self.classify(self.norm(self.blocks(self.words(ids) + self.places)).mean(1))

    torch.manual_seed(0)
    return Transformer()


def samples(name):
    rng = np.random.default_rng(0)
    if name == "transformer":
        return rng.integers(0, WORDS, (BATCH, TOKENS)), np.arange(BATCH)
    shape = (BATCH, 1, 8, 8) if name == "digits" else (BATCH, 3, SIDE, SIDE)
    return rng.standard_normal(shape, np.float32), np.arange(BATCH) % 10


def our_model(name):
    if name != "transformer":
        return lb.load(name)
    return lb.from_torch(transformer().eval(), peers.pytorch().from_numpy(samples(name)[0]))


def with_first_losses(step):
    """A function that takes a step, and gives the losses of the first few."""
    losses = np.array([step() for _ in range(LOSSES)])
    return lambda: (step(), losses)[1]


def our_trainer(name, optimizer):
    options = {"optimizer": optimizer, "learning_rate": LEARNING_RATE, "threads": THREADS}
    trainer, batch = lb.Trainer(our_model(name), device="cpu", **options), samples(name)
    return with_first_losses(lambda: trainer.step(*batch))


def our_fit(name, optimizer):
    """One endless `fit` of one batch an epoch, let go in turns to leave out its set-up."""
    gate, steps = threading.Barrier(2), 100 if name == "digits" else 1

    def wait():
        gate.wait()
        gate.wait()

    def fit():
        options = {"optimizer": optimizer, "learning_rate": LEARNING_RATE, "threads": THREADS}
        options |= {"on_epoch": lambda epoch, _: epoch % steps or wait(), "progress": False}
        try:
            gate.wait()
            lb.fit(our_model(name), *samples(name), epochs=10**9, device="cpu", **options)
        finally:
            gate.abort()

    threading.Thread(target=fit, daemon=True).start()
    return lambda: wait() or steps


def pytorch(name, optimizer):
    torch = peers.pytorch(gradients=True)
    x, y = map(torch.from_numpy, samples(name))

    def trained(model, x):
        options = {"momentum": 0.9} if optimizer == "SGD" else {}
        update = getattr(torch.optim, optimizer)(
            model.parameters(), LEARNING_RATE, fused=True, **options
        )

        def step():
            update.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            update.step()
            return loss.item()

        return with_first_losses(step)

    def in_layout(layout):
        model = peers.timm_model(name).to(memory_format=layout).train()
        return trained(model, x.contiguous(memory_format=layout))

    if name == "transformer":
        return trained(transformer(), x)
    return fastest(in_layout, [torch.contiguous_format, torch.channels_last])


def report(title, own, yardstick, other):
    row(title, f"{own * 1e3:.3g} ms", f"{yardstick}, {other * 1e3:.3g} ms", f"{other / own:.2f}")


def main():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    wanted, contest = sys.argv[1:] or ["resnet18", "transformer", "fit"], Contest(rounds=5)
    print(f"{target.describe()}; {THREADS} threads; batch {BATCH}\n")
    head("A step of", "Ours", "Yardstick", "Ratio")
    for name, optimizer in ("resnet18", "SGD"), ("resnet18", "Adam"), ("transformer", "Adam"):
        if name in wanted:
            times, losses = contest.run({"ours": our_trainer, "PyTorch": pytorch}, name, optimizer)
            peers.check_agreement(losses, 1e-3)
            report(f"{name}, {optimizer}", times["ours"], "PyTorch", times["PyTorch"])
    for name in ("resnet18", "digits") if "fit" in wanted else ():
        times, steps = contest.run({"ours": our_trainer, "fit": our_fit}, name, "Adam")
        report(f"`Trainer` on {name}", times["ours"], "`fit`", times["fit"] / steps["fit"])


if __name__ == "__main__":
    main()
