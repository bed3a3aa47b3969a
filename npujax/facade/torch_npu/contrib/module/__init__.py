from npujax.contrib import DropoutWithByteMask, NpuDropPath

__all__ = ["DropoutWithByteMask", "NpuDropPath"]
