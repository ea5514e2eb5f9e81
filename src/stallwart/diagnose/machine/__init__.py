"""Pure rules that judge a snapshot: for `doctor` all of them, and for an incident those that are relevant."""

from stallwart.diagnose.machine.assess import assess_machine, judge_machine
from stallwart.diagnose.machine.gpu_health import busy_reason
from stallwart.diagnose.machine.relevance import findings_for_job

__all__ = ["assess_machine", "busy_reason", "findings_for_job", "judge_machine"]
