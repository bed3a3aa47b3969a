"""Ops whose results are not unique, and the part of each that is."""

UNSPECIFIED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like"),
    *(f"nn.functional.{name}" for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu")),
    "nn.functional.feature_alpha_dropout",
}
"""Uninitialised or random values: only shapes and dtypes are compared. Other tests check the distributions."""

CANONICAL = {}
"""By op name, a function of the results and the sample, both on the CPU, that every right answer agrees on."""
