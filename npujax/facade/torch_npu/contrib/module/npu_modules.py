from npujax.contrib import DropoutWithByteMask

__all__ = ["DropoutWithByteMask"]
