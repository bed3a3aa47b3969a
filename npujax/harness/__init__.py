"""The test harness that Ascend's suites import as `torch_npu.testing`."""
