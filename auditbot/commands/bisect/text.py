"""What `auditbot bisect` prints."""

from collections.abc import Callable

from auditbot.records.bisections import Bisection, BisectStep
from auditbot.records.findings import Finding
from auditbot.render.wording import headline

_MAX_LISTED = 12


def finding_line(finding: Finding) -> str:
    whose = " in torch" if finding.owner == "torch" else ""
    return f"{finding.id}  {finding.kind}{whose}: {headline(finding):.160}"


def step_words(step: BisectStep) -> str:
    words = {"no-op": "absent (there is no such op)", "skipped": f"skipped. {step.detail}"}
    return words.get(step.state, step.state)


def describe(bisection: Bisection, label: Callable[[str], str]) -> str:
    verb = "appears" if bisection.change == "appears" else "disappears"
    found = f"Finding {bisection.finding}: {bisection.kind} in {bisection.op}\nIt {verb}"
    old, new = label(bisection.last_old), label(bisection.first_new)
    if bisection.exact:
        has = "without" if bisection.change == "appears" else "with"
        lines = [f"{found} with {new}.", f"The last one {has} it is {old}."]
    else:
        lines = [f"{found} after {old}, and no later than {new}."]
        if len(candidates := bisection.candidates) > 1:
            more = len(candidates) - _MAX_LISTED
            lines += [
                "The first is one of these:",
                *(f"  {label(name)}" for name in candidates[:_MAX_LISTED]),
            ]
            lines += [f"  and {more} more"] if more > 0 else []
    if commits := bisection.torch_commits:
        lines.append(f"torch's commits{' on main' if commits.on_main else ''}: {commits.url}")
    if bisection.predicted:
        lines.append("The device is emulated, so this is predicted.")
    return "\n".join([*lines, *(f"Note: {text}" for text in bisection.notes)])
