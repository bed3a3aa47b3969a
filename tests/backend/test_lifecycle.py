import pytest

from npujax.backend.lifecycle import Milestone
from processes import run


def test_a_milestone_runs_each_action_once_and_retries_one_that_failed():
    log, first = [], Milestone()
    second, failures = Milestone(first), [KeyError()]

    def flaky():
        second.reach()
        if failures:
            raise failures.pop()
        log.append("second")

    first.actions.append(lambda: log.append("first"))
    second.actions.append(flaky)
    with pytest.raises(KeyError):
        second.reach()
    assert first.reached and not second.reached
    second.reach(), second.reach()
    assert log == ["first", "second"] and second.reached


def test_a_fork_is_bad_once_the_device_has_been_started():
    code = """
        import os, torch, torch_npu

        def in_a_child():
            if not os.fork():
                weight = torch.ones(1, requires_grad=True)
                weight.grad = torch.ones(1)
                torch.manual_seed(0), torch.optim.SGD([weight]).step()
                print(torch.npu._is_in_bad_fork(), torch.npu.is_initialized(), end=" ")
                try:
                    print(torch.ones(1).npu().item(), flush=True)
                except RuntimeError as error:
                    print(str(error).partition(":")[0], flush=True)
                os._exit(0)
            os.wait()

        torch_npu.npu_rms_norm
        in_a_child()
        torch.npu.set_device(0)
        in_a_child()
        (torch.ones(1).npu() + 1).item(), (pending := torch.ones(1).npu() + 2)
        in_a_child()
        print(torch.npu._is_in_bad_fork(), torch.npu.is_initialized(), pending.item())
    """
    refused = "True False Cannot re-initialize NPU in forked subprocess"
    assert run(code).splitlines() == ["False False 1.0", refused, refused, "False True 3.0"]
