from npujax.parity.ascend_harness.decorator import Dtypes, Formats, instantiate_tests
