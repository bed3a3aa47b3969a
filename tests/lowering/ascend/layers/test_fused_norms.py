import torch
import torch.nn.functional as F
import torch_npu as ops
from formula import against, by_rows, int8


def residual(dtype=torch.float32):
    return [t.to(dtype) for t in (torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8))]


def rms(x, gamma):
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return x * rstd * gamma, rstd


def test_add_rms_norm_and_its_variants():
    def op(a, b, gamma):
        apart = ops.npu_add_rms_norm(a, b, gamma), ops.npu_add_rms_norm_cast(a, b, gamma)
        return apart, ops.npu_gemma_rms_norm(a + b, gamma), ops.npu_add_rms_norm_v2(a, b, gamma), a, b

    def formula(a, b, gamma):
        y, rstd = rms(x := a + b, gamma)
        y, gemma = y.half(), rms(x, 1 + gamma.float())[0].half()
        return (y, rstd, x), (y.float(), y, rstd, x), (gemma, rstd), rstd, y, x

    against(op, formula, *residual(torch.half))


def test_rms_norms_that_quantise():
    def op(a, b, gamma, beta, scale, zero):
        dynamic = ops.npu_add_rms_norm_dynamic_quant(a, b, gamma, smooth_scale1=scale, beta=beta)
        static = ops.npu_add_rms_norm_quant(a, b, gamma, scale, zero, beta, scale * 2)
        return (
            dynamic[0],
            dynamic[3],
            static,
            ops.npu_rms_norm_quant(a + b, gamma, beta, 1 / scale[:1], zero[:1]),
        )

    def formula(a, b, gamma, beta, scale, zero):
        y = rms(a + b, gamma)[0] + beta
        static = int8(y / scale + zero), int8(y / scale / 2), a + b
        return by_rows(y * scale), static, int8(y / scale[0] + zero[0])

    against(op, formula, *residual(), torch.randn(8), torch.rand(8) / 10, torch.arange(8).int())


def test_add_layer_norm_with_gradients():
    against(
        lambda *args: ops.npu_add_layer_norm(*args, 1e-5, True)[::3],
        lambda a, b, gamma, beta: (F.layer_norm(a + b, [8], gamma, beta), a + b),
        *(*residual(), torch.randn(8)),
        grad=True,
    )


def test_deep_norm_with_gradients():
    against(
        lambda a, b, gamma, beta: ops.npu_deep_norm(a, b, beta, gamma, 0.7)[2],
        lambda a, b, gamma, beta: F.layer_norm(0.7 * a + b, [8], gamma, beta, 1e-6),
        *(*residual(), torch.randn(8)),
        grad=True,
    )


def test_group_norms_with_an_activation():
    arguments = torch.randn(2, 6, 5), torch.randn(6), torch.randn(6)
    against(
        lambda x, w, b: ops.npu_group_norm_swish(x, 3, w, b, swish_scale=2.0)[0],
        lambda x, w, b: F.silu(2 * F.group_norm(x, 3, w, b)) / 2,
        *arguments,
        grad=True,
    )
    against(
        lambda x, w, b: ops.npu_group_norm_silu(x, w, b, 3)[0],
        lambda x, w, b: F.silu(F.group_norm(x, 3, w, b)),
        *arguments,
    )
