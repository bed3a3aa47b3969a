from processes import run

PROGRAM = """
    import io, torch
    from torch_npu.contrib import transfer_to_npu

    generator = torch.Generator("cuda").manual_seed(1)
    with torch.device("cuda"):
        made = [torch.ones(2)]
    made += [torch.randn(2, device="cuda:0", generator=generator), torch.tensor([1.0], device=0)]
    made += [torch.ones(2).to(torch.device("cuda")), made[0].new_zeros(2, device="cuda"), made[0].cuda(0)]
    made += [torch.cuda.DoubleTensor([1]), torch.ones(2).type("torch.cuda.FloatTensor")]
    made += [torch.nn.Linear(1, 1).to("cuda").bias, torch.nn.LSTM(1, 1).cuda().bias_hh_l0]
    torch.save(torch.ones(2), file := io.BytesIO())
    made += [torch.load(io.BytesIO(file.getvalue()), map_location=to) for to in ("cuda", {"cpu": "cuda:0"})]
    assert all(x.is_cuda and x.device.type == "npu" and x.dtype is torch.float32 for x in made)
    with torch.cuda.amp.autocast(), torch.cuda.device("cuda:0"), torch.cuda.stream(torch.cuda.Stream()):
        assert (made[0][None] @ made[0]).dtype is torch.half
    stream, event = torch.Stream(device="cuda"), torch.Event("cuda:0")
    assert isinstance(stream.record_event(event), torch.npu.Event) and isinstance(stream, torch.npu.Stream)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        made[0].sin()
    assert "aten::sin" in profile.key_averages().table()
    print(torch.cuda.get_device_name("cuda"), torch.cuda.amp.GradScaler is torch.npu.amp.GradScaler)
"""


def test_cuda_means_the_npu():
    assert run(PROGRAM, NPUJAX_FALLBACK="error") == "Ascend910B3 True"
