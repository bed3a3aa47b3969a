from npujax.npu.profiler import *  # noqa: F403
