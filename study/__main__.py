"""The entry point of the `study` command."""

import gc
import os
import sys

from study.commands.child_process import ERROR_PREFIX, stop_when_parent_exits
from study.commands.output_streams import protect_output_streams
from study.execution.signals import Interrupted, install_interrupt_handlers
from trainables.errors import DISK_FULL_MESSAGE, InputError, is_disk_full

# Imports and planning allocate millions of objects that are never freed. With Python's default of 700, collections
# would take a fifth of their time.
COLLECTION_THRESHOLD = 200_000
# How long a thread of torch busy-waits for the others. On a loaded machine, the default of 300,000 iterations takes
# more CPU time than the computation.
OPENMP_SPIN_COUNT = 5000


def main() -> None:
    gc.set_threshold(COLLECTION_THRESHOLD)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    protect_output_streams()
    try:
        install_interrupt_handlers()
        stop_when_parent_exits()
        from study.cli import app  # after the handlers, so that Ctrl-C during the import prints no traceback

        app(prog_name="study")
    except InputError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if not is_disk_full(error):
            raise
        print(f"{ERROR_PREFIX}{DISK_FULL_MESSAGE}", file=sys.stderr)
        sys.exit(1)
    except Interrupted as interruption:
        print("Interrupted. Finished runs are saved. Run the same command to resume.", file=sys.stderr)
        sys.exit(128 + interruption.signal_number)
    finally:
        gc.freeze()  # the interpreter's collections at exit then skip the imported libraries


if __name__ == "__main__":
    main()
