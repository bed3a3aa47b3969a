from npujax.npu.utils import get_cann_version
