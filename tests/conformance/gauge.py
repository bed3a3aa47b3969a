"""Ops whose results are not unique, and the part of each that is."""

import torch

UNSPECIFIED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like"),
    *(f"nn.functional.{name}" for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu")),
    "nn.functional.feature_alpha_dropout",
    *("nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d"),
}
"""Uninitialised or random values: only shapes and dtypes are compared. Other tests check distributions."""


def gram(vectors):
    return vectors.mH @ vectors


def layout(results):
    return [(tuple(t.shape), t.dtype) for t in results]


def svd(results, sample):
    """Singular vectors have free phases: they must be orthonormal, and give the matrix back."""
    u, s, v = results
    k = s.shape[-1]
    return layout(results), s, gram(u), gram(v), (u[..., :k] * s.unsqueeze(-2)) @ v[..., :k].mH


def linalg_svd(results, sample):
    u, s, vh = results
    return svd((u, s, vh.mH), sample)


def svd_lowrank(results, sample):
    """With `M` the rank exceeds `q`, and the subspace found is random. Within it, the SVD must be exact."""
    if (shift := sample.kwargs.get("M")) is None:
        return svd(results, sample)
    u, s, v = results
    a = (sample.input @ sample.args[0].mT - shift).detach()
    residual = (u.mH @ a @ v - torch.diag_embed(s)) / torch.linalg.matrix_norm(a, keepdim=True)
    return layout(results), gram(u), gram(v), residual


def eigh(results, sample):
    values, vectors = results
    return layout(results), values, gram(vectors), (vectors * values.unsqueeze(-2)) @ vectors.mH


def eigvals(values, sample):
    """Any order is right. They are sorted along a slanted line, which parts conjugate pairs."""
    return values.gather(-1, (values.real + 0.3 * values.imag).argsort(-1))


def eig(results, sample):
    values, vectors = results
    residual = sample.input.detach().to(vectors.dtype) @ vectors - vectors * values.unsqueeze(-2)
    return layout(results), eigvals(values, sample), vectors.norm(dim=-2), residual


def selection(dim_position):
    """Which of several equal elements is picked is left open, so the indices are checked against the input."""

    def canonical(results, sample):
        x, (values, indices) = torch.atleast_1d(sample.input.detach()), results
        dim = sample.args[dim_position] if len(sample.args) > dim_position else -1
        return (
            layout(results),
            values,
            x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim)),
        )

    return canonical


def argsort(indices, sample):
    """Unless the sort is stable, ties may come in any order."""
    if sample.kwargs.get("stable"):
        return indices
    dim = sample.args[0] if sample.args else sample.kwargs.get("dim", -1)
    return sample.input.detach().gather(dim, indices), indices.sort(dim).values


CANONICAL = {
    "argsort": argsort,
    "sort": lambda results, sample: (results[0], argsort(results[1], sample)),
    "kthvalue": selection(1),
    "mode": selection(0),
    "topk": selection(1),
    "svd": svd,
    "linalg.svd": linalg_svd,
    "svd_lowrank": svd_lowrank,
    "pca_lowrank": svd,
    "linalg.eigh": eigh,
    "linalg.eig": eig,
    "linalg.eigvals": eigvals,
}
"""By op name, a function of the results and the sample, both on the CPU, that all right answers agree on."""
