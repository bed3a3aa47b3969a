from npujax.compile.backend import backend as _npu_backend_entrypoint
