"""Makes build/emulated/TARGET from the objects of the last build."""

import argparse

from .module import GPUS, build

parser = argparse.ArgumentParser(prog="python -m emulation", description=__doc__)
parser.add_argument("targets", nargs="+", choices=GPUS)
for target in parser.parse_args().targets:
    try:
        print(build(target))
    except RuntimeError as error:
        parser.exit(1, f"error: {error}\n")
