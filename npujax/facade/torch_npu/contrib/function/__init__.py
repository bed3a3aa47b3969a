from npujax.contrib import dropout_with_byte_mask

__all__ = ["dropout_with_byte_mask"]
