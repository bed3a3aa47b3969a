import pytest

from fuzz.programs import check, program
from npujax.tensor import storage


@pytest.mark.parametrize(
    ("seed", "mode"), [(0, "graph"), (1, "graph"), (2, "graph"), (272, "graph"), (1, "eager")]
)
def test_a_random_program_reads_what_the_cpu_does(seed, mode):
    check(seed, mode)


def test_a_fault_is_found_and_comes_with_its_program(monkeypatch):
    monkeypatch.setattr(storage, "scalar", lambda offset, scalar=storage.scalar: scalar(0))
    with pytest.raises(AssertionError, match="read") as caught:
        check(0, "graph")
    assert caught.value.__notes__ == [program(0) + "\ncheck('graph')"]
