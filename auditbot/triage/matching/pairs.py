"""A finding beside one issue: what the two have in common."""

from functools import cached_property

from auditbot.triage.matching.mentions import Mention, mentions
from auditbot.triage.matching.names import Target, key_of
from auditbot.triage.matching.reports import Report


class Pair:
    def __init__(self, target: Target, report: Report, *, in_torch: bool) -> None:
        self.target = target
        self.report = report
        self.in_torch = in_torch
        self.mentions = mentions(report, target.names, of_torch=target.is_kernel)
        self.in_title = [mention for mention in self.mentions if mention.passage.is_title]
        self.in_body = [mention for mention in self.mentions if not mention.passage.is_title]

    @cached_property
    def rivals(self) -> list[str]:
        """The other ops that the title names."""
        target = self.target
        ours = target.names.keys | target.culprit.keys | target.hints.keys
        return [op for op in self.report.title_ops if not ours & {key_of(part) for part in op.split(".")}]

    @cached_property
    def has_error(self) -> bool:
        """Whether the issue gives the finding's error, where that is a telling one."""
        message = self.target.message
        return message is not None and (
            any(message.is_same(quoted) for quoted in self.report.messages)
            or any(message.is_told_by(passage.text) for passage in self.report.passages)
        )

    @cached_property
    def has_file(self) -> bool:
        return any(self.target.is_file(path) for _, path in self.report.files)

    @cached_property
    def culprit_mentions(self) -> list[Mention]:
        found = mentions(self.report, self.target.culprit, of_torch=False)
        frames = self.report.frames(self.package)
        return found or [
            Mention(self.target.function, passage, "", "", is_plain=False)
            for passage, _ in self.report.files
            if self.target.function in frames and f"in {self.target.function}" in passage.text
        ]

    @property
    def package(self) -> str:
        return next(iter(self.target.path.parts), "")

    @cached_property
    def has_hint(self) -> bool:
        return any(
            hint.passage.is_title
            for hint in mentions(self.report, self.target.hints, of_torch=self.target.is_kernel)
        )
