from npujax.npu.optim import *  # noqa: F403
