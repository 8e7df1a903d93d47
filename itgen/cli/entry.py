"""Exit statuses: 0 for success, 2 for refused input, and others for a failure or a stop."""

import os
import shlex
import signal
import sys
from collections.abc import Sequence

from itgen.cli import commands
from itgen.cli.parser import parse_arguments
from itgen.cli.printing import plain_warnings, speaks
from itgen.errors import InputError
from itgen.runs.signals import StoppedError


def main(words: Sequence[str] | None = None) -> int:
    """Run the command line `words`, by default the process's own, and return the exit status."""
    arguments = None
    try:
        arguments = parse_arguments(sys.argv[1:] if words is None else words)
        with plain_warnings():
            commands.execute(arguments)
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
    except OSError as error:
        status, message = 1, f"error: {error}; what was saved before is intact"
    if status != 2 and arguments is not None and hasattr(arguments, "resume") and arguments.out:
        again = ["itgen", arguments.command, "--out", str(arguments.out), "--resume"]
        again += (
            [f"--model.factory={arguments.factory}"] if getattr(arguments, "factory", None) else []
        )
        message += f". To continue: {shlex.join(again)}"
    if speaks():
        print(f"itgen: {message}", file=sys.stderr)
    return status
