from npujax.harness.decorator import Dtypes, Formats, instantiate_tests
