from npujax.harness.testcase import TestCase, run_tests
