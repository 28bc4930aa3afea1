"""What the stand-in remembers, and what people can do to it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

BOT = "github-actions[bot]"
PERSON = "maintainer"
HOME = "acme/audit"
TOKEN = "ghs_standInOnlyToken0123"


@dataclass
class StoredIssue:
    repository: str
    number: int
    title: str
    body: str | None = None
    author: str = PERSON
    labels: list[str] = field(default_factory=list)
    state: str = "open"
    state_reason: str | None = None
    closed_by: str | None = None
    closed_at: datetime | None = None
    locked: bool = False
    pull_request: bool = False
    merged: bool = False
    indexed: bool = True  # False while the search lags
    gone: str | None = None  # "deleted", or the reference that it was transferred to
    comments: list[tuple[str, str]] = field(default_factory=list)  # author, text
    events: list[tuple[str, str]] = field(default_factory=list)  # actor, "closed" or "reopened"

    def close(self, reason="completed", *, by=PERSON, at=datetime(2026, 1, 1, tzinfo=UTC)):
        self.state, self.state_reason, self.closed_by, self.closed_at = "closed", reason, by, at
        self.events.append((by, "closed"))
        return self

    def reopen(self, *, by=PERSON):
        self.state, self.state_reason, self.closed_by, self.closed_at = "open", "reopened", None, None
        self.events.append((by, "reopened"))

    def edit_in_browser(self, body):
        self.body = body.replace("\r\n", "\n").replace("\n", "\r\n")

    def tick(self, words):
        (line,) = [line for line in self.body.splitlines() if line.startswith("- [ ]") and words in line]
        self.edit_in_browser(self.body.replace(line, line.replace("[ ]", "[x]", 1)))


@dataclass
class Repository:
    id: int
    name: str
    issues: list[StoredIssue] = field(default_factory=list)
    has_issues: bool = True
    archived: bool = False
    moved_to: str | None = None
    tags: dict[str, datetime] = field(default_factory=dict)  # with the date of each one's commit


@dataclass
class World:
    repositories: dict[str, Repository] = field(default_factory=dict)
    login: str = BOT  # whose token it is; a name that ends in [bot] makes it an installation token
    may_write: bool = True
    may_label: bool = True
    lists_closed_by: bool = True  # the key is optional
    tokeniser: str = "words"  # "words" splits at _ . and ::, "identifiers" keeps _
    incomplete_search: bool = False
    searches_a_minute: int = 30
    searches: int = 0

    def __post_init__(self):
        for name in (HOME, "kornia/kornia", "pytorch/pytorch"):
            self.repository(name)

    def repository(self, name=HOME):
        return self.repositories.setdefault(name, Repository(len(self.repositories) + 1, name))

    def add(self, title, body=None, *, repository=HOME, **more):
        issues = self.repository(repository).issues
        issues.append(StoredIssue(repository, len(issues) + 1, title, body, **more))
        return issues[-1]
