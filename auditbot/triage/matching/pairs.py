"""A finding beside one issue: what the two have in common."""

from functools import cached_property

from auditbot.triage.matching.mentions import Mention, mentions
from auditbot.triage.matching.names import key_of
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.targets import Target

TORCH_PREFIXES = ("torch.", "linalg.", "F.")


class Pair:
    def __init__(self, target: Target, report: Report, *, in_torch: bool) -> None:
        self.target = target
        self.report = report
        self.in_torch = in_torch
        found = mentions(report, target.names, of_torch=target.is_kernel)
        # A tracker's lines all cite other issues, and mean what they say.
        self.mentions = [mention for mention in found if report.is_tracker or not mention.is_aside]
        self.asides = [mention for mention in found if mention not in self.mentions]
        self.in_title = [mention for mention in self.mentions if mention.passage.is_title]
        self.in_body = [mention for mention in self.mentions if not mention.passage.is_title]

    @cached_property
    def rivals(self) -> list[str]:
        """The other ops that the title names."""
        ours = self.target.keys
        others = (op for op in self.report.title_ops if ours.isdisjoint(map(key_of, op.split("."))))
        # A torch function in the title is how the library's op fails, not another op.
        return [op for op in others if self.target.is_kernel or not op.startswith(TORCH_PREFIXES)]

    @cached_property
    def names_other_ops(self) -> bool:
        """Whether any part of the issue names another of the library's ops."""
        named = {*self.report.library_names, *self.report.frames(self.package)[-1:]}
        return not self.target.is_kernel and bool({key_of(name) for name in named} - self.target.keys)

    @cached_property
    def has_error(self) -> bool:
        """Whether the issue gives the finding's error, where that is a telling one."""
        message = self.target.message
        return message is not None and (
            any(message.is_same(quoted) for quoted in self.report.messages)
            or any(message.is_told_by(passage.text) for passage in self.report.passages)
            or (not self.report.messages and message.is_begun_in(self.report.text))
        )

    @cached_property
    def has_file(self) -> bool:
        return any(self.target.is_file(path) for _, path in self.report.files)

    @cached_property
    def culprit_mentions(self) -> list[Mention]:
        named = mentions(self.report, self.target.culprit, of_torch=False)
        found = [mention for mention in named if not mention.is_aside]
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
    def hints(self) -> list[Mention]:
        return mentions(self.report, self.target.hints, of_torch=self.target.is_kernel)

    @property
    def has_hint(self) -> bool:
        """Whether the title has a part of the op's name."""
        return any(hint.passage.is_title for hint in self.hints)
