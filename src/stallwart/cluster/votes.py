"""Makes one decision on a restart out of each node's."""

from stallwart.cluster.messages import Decision
from stallwart.cluster.roll import Member
from stallwart.terminal.hosts import brief_hosts


def count_votes(members: list[Member]) -> Decision | None:
    """Return None while votes are still to come, or when nobody has asked."""
    votes = [(member.summary.host, member.status.vote) for member in members if member.present and member.status.vote]
    if not votes:
        return None
    gone = [member for member in members if not member.present]
    if gone and not any(member.summary.elastic for member in members):
        lost = [member.summary.host for member in gone if not member.status.left]
        hosts = brief_hosts(lost or [member.summary.host for member in gone])
        return Decision(reason=f"{hosts} is lost" if lost else f"the supervisor on {hosts} has ended")
    if len(votes) < len(members) - len(gone):
        return None
    if vetoes := [(host, vote.veto) for host, vote in votes if vote.veto]:
        host, veto = vetoes[0]
        return Decision(reason=veto if len(vetoes) == len(votes) else f"on {host}, {veto}")
    replaces_gpu = any(vote.replaces_gpu for _, vote in votes)  # one change at a time
    leading = next((vote for _, vote in votes if vote.proposal), votes[0][1])
    if all(vote.hopeless for _, vote in votes) and not (replaces_gpu or leading.proposal):
        return Decision(reason=leading.hopeless)
    return Decision(workarounds=leading.workarounds, proposal=None if replaces_gpu else leading.proposal)
