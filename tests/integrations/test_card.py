"""`npujax run`, and what works without the projects that it is for."""

import os
import shutil
import sys

import torch
import torch_npu

from npujax.integrations import imports, smi, vllm_ascend
from processes import python

PROBE = """
import acl, subprocess, sys
listing = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, check=True).stdout
print(acl.get_soc_name(), acl.rt.get_device_count(), listing.count("910B3"), sys.argv[1:])
sys.exit(7)
"""


def test_a_command_finds_a_card_only_on_request():
    done = python(
        "-m", "npujax", "run", sys.executable, "-c", PROBE, "a b; $c", ASCEND_RT_VISIBLE_DEVICES="0,1"
    )
    assert (done.returncode, done.stdout) == (7, "Ascend910B3 (2, 0) 2 ['a b; $c']\n")
    assert "No module named 'acl'" in python("-c", PROBE).stderr and shutil.which("npu-smi") is None


def test_a_real_one_wins(tmp_path):
    (tmp_path / "acl.py").write_text("print('real acl')")
    (tmp_path / "npu-smi").write_text("#!/bin/sh\necho real smi")
    (tmp_path / "npu-smi").chmod(0o700)
    paths = {"PATH": f"{os.environ['PATH']}:{tmp_path}", "PYTHONPATH": str(tmp_path)}
    done = python("-m", "npujax", "run", "sh", "-c", "npu-smi info; python -c 'import acl'; absent", **paths)
    assert (done.returncode, done.stdout) == (127, "real smi\nreal acl\n")


def test_the_board_names_the_chip(capsys):
    smi.main(["info", "-t", "board", "-i", "0", "-c", "0"])
    fields = dict(map(str.strip, line.split(":")) for line in capsys.readouterr().out.splitlines())
    assert fields["Chip Type"] + fields["Chip Name"] == torch.npu.get_device_name()


def test_an_action_follows_an_import(tmp_path, monkeypatch):
    (tmp_path / "late_package.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    seen = []
    imports.after_import("late_package", lambda: seen.append(sys.modules["late_package"].ready))
    assert not seen and __import__("late_package") and seen == [True]


def test_vllm_ascends_ops_have_bodies(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    vllm_ascend.install()
    logits = torch.randn(3, 8)
    weights, experts, _ = torch.ops._C_ascend.moe_gating_top_k(
        logits.npu(), 2, 1, 1, 1, 1, 0, False, 1.0, 1e-20
    )
    best = logits.topk(2)
    torch.testing.assert_close((weights.cpu(), experts.cpu().long()), (best.values.softmax(1), best.indices))
    assert torch_npu._C._weak_ref_tensor(weights).data_ptr() == weights.data_ptr()
    assert torch.ops._C_ascend.npu_sign_bits_pack(torch.arange(8.0).npu() - 2.5, size=1).tolist() == [[248]]
    query, key = torch.randn(1, 1, 2, 8), torch.randn(1, 4, 1, 8)
    picked = torch.tensor([[[[3, 1]]]], dtype=torch.int32)
    attended, *_ = torch.ops._C_ascend.npu_sparse_flash_attention(
        query.npu(), key.npu(), key.npu(), picked.npu(), 0.5
    )
    keys = key[0, [3, 1], 0]
    torch.testing.assert_close(attended.cpu(), (query @ keys.T * 0.5).softmax(-1) @ keys)


def test_fusion_patterns_are_accepted_with_a_warning():
    code = "import torch, torchair; torchair.register_replacement(torch.neg, torch.neg, [])"
    assert "does not apply fusion patterns" in (done := python("-c", code)).stderr and not done.returncode
