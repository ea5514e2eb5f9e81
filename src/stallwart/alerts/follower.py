"""Passes a run's events on to the receivers that the user has asked for."""

from stallwart.watch.followers import Follower, Run
from stallwart.watch.settings import is_trial


def follow(run: Run) -> Follower | None:
    settings = run.settings
    if is_trial(run.environment) or not (settings.notify or settings.on_incident or settings.prometheus):
        return None
    from stallwart.alerts.alerter import Alerter

    return Alerter(run)
