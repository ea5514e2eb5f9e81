from stallwart.watch.followers import Follower, Run


def follow(run: Run) -> Follower | None:
    return None
