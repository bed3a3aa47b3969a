"""Running a whole program on the CPU and in both of the npu's modes."""
