"""Exit statuses: 0 for success, 2 for refused input, and others for a failure or a stop."""

import os
import shlex
import signal
import sys
from collections.abc import Sequence

from itgen.cli import commands
from itgen.cli.parser import parse_arguments
from itgen.cli.printing import plain_warnings, speaks
from itgen.config.limits import lacks_memory, overflows
from itgen.errors import InputError
from itgen.runs.signals import StoppedError, ending_with_first_rank

_OVERFLOW = "a number outgrew the floating-point range; lower the rate, the noise or the decay"
_NO_MEMORY = (
    "there is not enough memory. Use a smaller model, fewer rows (data.train_size), smaller "
    "batches or fewer processes, or raise the limit; what was saved before is intact"
)


def main(words: Sequence[str] | None = None) -> int:
    """Run an `itgen` command from Python.

    Args:
        words: the command line without `itgen` itself; by default that of the process.

    Returns:
        The exit status. It is 0 for success, 2 for refused input, 1 for a failed write or a lack of
        memory, and 128 plus the signal's number for a stop.

    Examples:
        >>> from itgen.cli import main
        >>> main(["train", "--delta=2"])
        2
    """
    arguments = None
    try:
        arguments = parse_arguments(sys.argv[1:] if words is None else words)
        with ending_with_first_rank(), plain_warnings():
            commands.execute(arguments, owns_process=words is None)
        return 0
    except InputError as error:
        status, message = 2, f"error: {error}"
    except StoppedError as error:
        status, message = 128 + error.signal_number, str(error)
    except KeyboardInterrupt:
        status, message = 128 + signal.SIGINT, "interrupted"
    except BrokenPipeError:
        # The reader has gone, as `head` does; Python would complain again on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if lacks_memory(error):
            # Any rank may be the one that ran out, and the same settings would do so again.
            print(f"itgen: error: {_NO_MEMORY}", file=sys.stderr)
            return 1
        if overflows(error):
            status, message = 2, f"error: {_OVERFLOW} ({error})"
        elif isinstance(error, OSError):
            status, message = 1, f"error: {error}; what was saved before is intact"
        else:
            raise
    if status != 2 and arguments is not None and hasattr(arguments, "resume") and arguments.out:
        again = ["itgen", arguments.command, "--out", str(arguments.out), "--resume"]
        again += (
            [f"--model.factory={arguments.factory}"] if getattr(arguments, "factory", None) else []
        )
        again += [f"--dask={arguments.dask}"] if getattr(arguments, "dask", None) else []
        message += f". To continue: {shlex.join(again)}"
    if speaks():
        print(f"itgen: {message}", file=sys.stderr)
    return status
