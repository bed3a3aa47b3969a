"""`make fuzz`: try one seed after another, and print the first program that fails."""

import argparse
import itertools
import os
import random
import time

from fuzz.programs import check

parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first seed")
parser.add_argument("--seconds", type=float, default=300)
options = parser.parse_args()

os.environ["NPUJAX_CACHE"] = "off"  # No program comes twice.
deadline = time.monotonic() + options.seconds
for seed in itertools.count(options.seed):
    check(seed, "graph")
    check(seed, "eager")
    if time.monotonic() > deadline:
        break
print(f"The seeds from {options.seed} to {seed} agree with the CPU in both modes.")
