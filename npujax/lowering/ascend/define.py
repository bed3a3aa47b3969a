from npujax.lowering.by_name import expect, expect_one_of, unsupported  # noqa: F401
from npujax.lowering.registry import Dtypes, F, Typed  # noqa: F401
