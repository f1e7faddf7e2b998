"""The one error that blames what the user gave us."""


class InputError(Exception):
    """A log, config or argument cannot be used. The message says where, what and what to do.

    The command line prints it without a traceback and exits with status 2.
    """
