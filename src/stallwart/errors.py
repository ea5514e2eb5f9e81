"""The exception whose message is shown to the user."""


class UserError(Exception):
    """Bad input or a wrong call. The command line prints the message, without a traceback, and exits."""

    def __init__(self, message: str, exit_status: int = 2) -> None:
        super().__init__(message)
        self.exit_status = exit_status
