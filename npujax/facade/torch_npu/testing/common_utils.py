from npujax.harness.common_utils import (
    SkipIfNotGteCANNVersion,
    SupportedDevices,
    check_operators_in_prof,
    create_common_tensor,
    create_dtype_tensor,
    get_npu_device,
    set_npu_device,
    test_2args_broadcast,
)
