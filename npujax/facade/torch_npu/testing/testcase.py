from npujax.parity.ascend_harness.testcase import TestCase, run_tests
