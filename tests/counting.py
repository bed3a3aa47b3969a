"""What a block of code cost."""

import contextlib

import torch

import npujax


@contextlib.contextmanager
def counted():
    """The programs that were built or loaded in the block, and those that were run."""
    torch.npu.synchronize()
    before, counts = npujax.metrics(), {}
    yield counts
    after = npujax.metrics()
    built = after.compiles + after.cache_hits - before.compiles - before.cache_hits
    counts.update(compiles=built, executions=after.executions - before.executions)
    assert after.reruns == before.reruns
