"""A child of the notifier that sends one message through Apprise, or only checks the URL. It prints why it failed."""

import json
import logging.handlers
import sys

UNUSABLE = 3


def send(url: str, message: tuple[str, str] | None) -> tuple[int, str]:
    """Return an exit status and the reason for a failure. Without a message, only check the URL."""
    try:
        import apprise
    except ImportError:
        return UNUSABLE, "it needs the extra `alerts`; in Stallwart's environment, run: pip install apprise"
    log = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("apprise").addHandler(log)
    receiver = apprise.Apprise()
    if not receiver.add(url):
        # Apprise's own warning would quote the URL.
        return UNUSABLE, "Apprise does not know this kind of URL, or a part of it is wrong or missing"
    if message is None:
        return 0, ""
    title, body = message
    sent = receiver.notify(
        body=body, title=title, notify_type=apprise.NotifyType.FAILURE, body_format=apprise.NotifyFormat.TEXT
    )
    warnings = (" ".join(each.getMessage().split()) for each in log.buffer if each.levelno >= logging.WARNING)
    return (0, "") if sent else (1, next(filter(None, warnings), ""))


def main() -> None:
    status, why = send(**json.load(sys.stdin))
    print(why)
    sys.exit(status)
