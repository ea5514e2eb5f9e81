"""Writes the page of causes: python -m stallwart.diagnose.knowledge.page > docs/causes.md"""

from collections.abc import Iterator

from stallwart.diagnose.knowledge import CauseEntry, Knowledge, Rule, built_in_knowledge
from stallwart.util.text import shorten

_MOST_SIGNS = 8
_RESTART = {True: "may help", False: "does not help", None: "depends"}


def render(knowledge: Knowledge) -> str:
    return "\n".join(_lines(knowledge)) + "\n"


def _lines(knowledge: Knowledge) -> Iterator[str]:
    yield "# Causes\n"
    yield f"Stallwart tells {len(knowledge.causes)} causes apart with {len(knowledge.rules)} [rules](rules.md)."
    yield "The ids are part of its interface. This page is generated from the knowledge base:\n"
    yield "    python -m stallwart.diagnose.knowledge.page > docs/causes.md\n"
    yield "| Cause | In short | A restart |\n|---|---|---|"
    for cause in knowledge.causes.values():
        yield f"| [`{cause.id}`](#{cause.id.replace('.', '')}) | {cause.summary} | {_RESTART[cause.restart_helps]} |"
    for cause in knowledge.causes.values():
        yield from _cause(cause, knowledge)
    yield "\n## Xid and SXid codes\n\n| Codes | Meaning | Points to |\n|---|---|---|"
    for rule in knowledge.rules.values():
        if rule.xid or rule.sxid:
            codes = f"{'Xid' if rule.xid else 'SXid'} {', '.join(map(str, rule.xid or rule.sxid))}"
            causes = ", ".join(f"`{cause}`" for cause in rule.weights) or "nothing"
            yield f"| {codes} | {rule.says} | {causes} |"
    yield "\n## Harmless lines\n\n| Example | Why it is harmless |\n|---|---|"
    for rule in knowledge.rules.values():
        if rule.role == "noise" and rule.says:
            yield f"| {_example(rule)} | {rule.says} |"


def _cause(cause: CauseEntry, knowledge: Knowledge) -> Iterator[str]:
    yield f"\n## {cause.id}\n\n{cause.summary} {cause.explanation}\n"
    for label, advice in (("Fix", cause.remedy), ("Workaround", cause.workaround), ("Next test", cause.next_test)):
        if advice:
            yield f"- **{label}.** {advice}"
    if cause.switch:
        variables = " ".join(f"{name}={value}" for name, value in cause.switch.variables.items())
        yield f"- **`run --workarounds`** sets `{variables}`."
    signs = [rule for rule in knowledge.rules.values() if rule.match and rule.weights.get(cause.id, 0) > 0]
    signs.sort(key=lambda rule: -rule.weights[cause.id])
    yield "\n| Strongest signs in a log | Weight |\n|---|---|"
    for rule in signs[:_MOST_SIGNS]:
        yield f"| {_example(rule)} | {rule.weights[cause.id]:g}{', proof' if rule.proves == cause.id else ''} |"


def _example(rule: Rule) -> str:
    return "`" + shorten(rule.samples[0], 130).replace("`", "'").replace("|", "\\|") + "`"


if __name__ == "__main__":
    print(render(built_in_knowledge()), end="")
