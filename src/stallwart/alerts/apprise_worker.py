"""A child of the notifier that sends one message through Apprise, or only checks the URL. It prints why it failed."""

import json
import logging
import sys

UNUSABLE = 3


class _FirstWarning(logging.Handler):
    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = self.text or " ".join(record.getMessage().split())


def send(url: str, message: tuple[str, str] | None) -> tuple[int, str]:
    """Return an exit status and the reason for a failure. Without a message, only check the URL."""
    try:
        import apprise
    except ImportError:
        return UNUSABLE, "it needs the extra `alerts`; in Stallwart's environment, run: pip install apprise"
    warning = _FirstWarning(logging.WARNING)
    logging.getLogger("apprise").addHandler(warning)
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
    return (0, "") if sent else (1, warning.text)


def main() -> None:
    status, why = send(**json.load(sys.stdin))
    print(why)
    sys.exit(status)
