from npujax.device.compile import backend as _npu_backend_entrypoint
