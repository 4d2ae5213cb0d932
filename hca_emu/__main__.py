"""The process of the hca-emu command."""

import gc

_ALLOCATIONS_PER_COLLECTION = 100_000


def main() -> None:
    # Modules and a fabric's nodes are no garbage, and at the usual rate, looking at them is a tenth of a short run.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    from .cli import main as command

    command(prog_name="hca-emu")


if __name__ == "__main__":
    main()
