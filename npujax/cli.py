"""The `npujax` command."""

from __future__ import annotations

import argparse
import platform
import sys
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

import _npujax_boot
import npujax
from npujax import settings


def info(args: argparse.Namespace) -> int:
    """Show versions, the XLA device and the settings."""
    rows = {"npujax": npujax.__version__, "python": platform.python_version()}
    rows |= {package: metadata.version(package) for package in ("torch", "jax", "jaxlib", "numpy")}
    if _npujax_boot.disabled():
        rows["device"] = "turned off by NPUJAX_DISABLE"
    else:
        from npujax.runtime import xla

        current = settings.current()
        rows["XLA device"] = f"{xla.device()} ({xla.capacity() / 2**30:.0f} GiB)"
        rows |= {"mode": current.mode, "chip": current.chip.name, "fallback": current.fallback}
        rows["overflow"] = "saturation" if current.saturate else "inf and NaN"
    for name, value in rows.items():
        print(f"{name:<12}{value}")
    return 0


def ops(args: argparse.Namespace) -> int:
    """List each op's route: lowered, decomposed, a CPU fallback, or refused."""
    from npujax.device.catalogue import catalogue

    rows = [row for row in catalogue() if args.text in row.name]
    for row in rows:
        print(f"{row.name:<64} {row.route:<11}{row.note}".rstrip())
    counts = Counter(row.route for row in rows)
    print(", ".join(f"{count} {route}" for route, count in counts.most_common()) or "no op matches")
    return 0


def demo(args: argparse.Namespace) -> int:
    """Run a small fp16 network in Ascend formats on the CPU, in eager mode and in graph mode."""
    from npujax.parity import demo

    return demo.main()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="npujax", description="A stand-in for Ascend's torch_npu, on XLA.")
    parser.add_argument("--version", action="version", version=npujax.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (info, ops, demo):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    commands.choices["ops"].add_argument("text", nargs="?", default="", help="only names that contain this")
    args = parser.parse_args(argv)
    try:
        settings.current()
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if _npujax_boot.disabled() and args.run is not info:
        parser.error("NPUJAX_DISABLE has turned the device off")
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
