from npujax.distributed.backend import is_hccl_available
