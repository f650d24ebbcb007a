"""Writes the diagram of a node's life into the README beside it, from the table of transitions."""

import re

from asyncrdzv._protocol.life import TRANSITIONS, Input, Phase
from tests.support import ROOT

PAGE = ROOT / "tests/protocol/life/README.md"
#: These come in nearly every phase, so their arrows would hide the rest. They go into a table.
ENDINGS = [
    Input.LEAVE,
    Input.RUN_FINISHED,
    Input.PLACE_LOST,
    Input.EVICTION,
    Input.ERROR,
    Input.WRITE_FAILED,
    Input.BUG,
]
IN_THE_DIAGRAM = set(Phase) - {
    *(Phase.FINISHED, Phase.DISMISSED, Phase.EVICTED, Phase.FAILED, Phase.CRASHED, Phase.LOST)
}


def words(member):
    return member.name.lower().replace("_", " ")


def markdown():
    arrows, rows = [], {}
    for input in Input:
        for phase in Phase:
            if not (step := TRANSITIONS.get((phase, input))):
                continue
            if input not in ENDINGS and phase in IN_THE_DIAGRAM:
                arrows.append(
                    f"    {phase.name.lower()} --> {step.phase.name.lower()}: {words(input)}"
                )
            else:
                rows.setdefault((input, step), []).append(words(phase))
    table = [
        f"| {words(input)} | {', '.join(phases)} | {words(step.phase)} | "
        f"{', '.join(map(words, step.actions))} |"
        for (input, step), phases in rows.items()
    ]
    head = ["| Input | In these phases | Leads to | Actions |", "|---|---|---|---|"]
    return "\n".join(["```mermaid", "stateDiagram-v2", *arrows, "```", "", *head, *table])


def updated():
    part = re.compile(r"(?s)(?<=<!-- life: begin -->\n).*(?=<!-- life: end -->)")
    text, count = part.subn(markdown() + "\n\n", PAGE.read_text())
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(updated())
