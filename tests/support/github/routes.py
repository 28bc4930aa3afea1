"""How the stand-in answers a request."""

import re
import shlex
import time
from dataclasses import dataclass, field
from urllib.parse import urlencode

from tests.support.github import shapes
from tests.support.github.world import HOME, TOKEN

MAX_TITLE, MAX_BODY, DEEPEST_ITEM = 256, 65_536, 9_900
_PATH = re.compile(r"/(?:repos/([^/]+/[^/]+)|repositories/(\d+))(/issues(?:/(\d+)(/comments|/events)?)?)?")
_TOKENS = {"words": r"[a-z0-9]+", "identifiers": r"\w+"}


@dataclass
class Request:
    verb: str
    path: str
    query: dict[str, str]
    data: dict | None
    authorization: str


@dataclass
class Reply:
    status: int
    data: object
    headers: dict[str, str] = field(default_factory=dict)


def error(status, message, headers=None):
    return Reply(status, {"message": message, "documentation_url": "/docs"}, headers or {})


def spent_limit(status=403, seconds=3600):
    reset = str(int(time.time() + seconds))
    return error(
        status, "API rate limit exceeded", {"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset}
    )


_NOT_FOUND = error(404, "Not Found")
_FORBIDDEN = error(403, "Resource not accessible by integration")


class Routes:
    def __init__(self, world, base):
        self.world, self.base = world, base

    @property
    def is_installation(self):
        return self.world.login.endswith("[bot]")

    def answer(self, request):
        if request.authorization.split()[-1:] != [TOKEN]:
            return error(401, "Bad credentials")
        if request.path == "/user":
            return (
                _FORBIDDEN if self.is_installation else Reply(200, shapes.user(self.base, self.world.login))
            )
        if request.path == "/search/issues":
            return self.search(request.query)
        if found := re.fullmatch(r"/repos/([^/]+/[^/]+)/commits/(.+)", request.path):
            return self.commit(*found.groups())
        found = _PATH.fullmatch(request.path)
        for repository in self.world.repositories.values() if found else ():
            if repository.name.lower() == (found[1] or "").lower() or str(repository.id) == found[2]:
                return self.in_repository(request, repository, *found.groups()[2:])
        return _NOT_FOUND

    def commit(self, name, tag):
        if name not in self.world.repositories:
            return _NOT_FOUND
        if (date := self.world.repository(name).tags.get(tag)) is None:
            return error(422, f"No commit found for SHA: {tag}")
        return Reply(200, {"sha": "0" * 40, "commit": {"committer": {"date": f"{date:%Y-%m-%dT%H:%M:%SZ}"}}})

    def in_repository(self, request, repository, tail, number, part):
        if repository.moved_to:
            location = f"{self.base}/repositories/{self.world.repository(repository.moved_to).id}{tail or ''}"
            return error(301 if request.verb == "GET" else 307, "Moved Permanently", {"location": location})
        if not tail:
            return Reply(200, shapes.repository(self.base, repository, push=not self.is_installation))
        if request.verb != "GET" and (refusal := self.refusal(repository, request.data)):
            return refusal
        if number:
            issues = [issue for issue in repository.issues if issue.number == int(number)]
            return self.on_issue(request, issues[0], part) if issues else _NOT_FOUND
        return (
            self.listing(request, repository) if request.verb == "GET" else self.create(request, repository)
        )

    def refusal(self, repository, data):
        if not self.world.may_write or (self.is_installation and repository.name != HOME):
            return _FORBIDDEN
        if not repository.has_issues:
            return error(410, "Issues are disabled for this repo")
        if len(data.get("title", "")) > MAX_TITLE or len(data.get("body", "")) > MAX_BODY:
            return error(422, "Validation Failed")
        return None

    def listing(self, request, repository):
        query = request.query
        labels = set(filter(None, query.get("labels", "").split(",")))
        issues = [
            issue
            for issue in repository.issues
            if query.get("state", "open") in ("all", issue.state)
            and query.get("creator", issue.author) == issue.author
            and labels <= set(issue.labels)
            and not issue.gone
        ]
        issues = issues if query.get("direction") == "asc" else issues[::-1]
        with_closed_by = self.world.lists_closed_by
        path = f"/repositories/{repository.id}/issues"
        return self.page(
            issues, lambda i: shapes.issue(self.base, i, with_closed_by=with_closed_by), path, query
        )

    def page(self, items, shape, path, query):
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        start = int(query["after"], 16) if "after" in query else (page - 1) * size
        if "after" not in query and start >= DEEPEST_ITEM:
            return error(422, "Pagination with the page parameter is not supported for large datasets")
        following = urlencode(query | {"after": f"{start + size:x}", "page": page + 1})
        link = {"link": f'<{self.base}{path}?{following}>; rel="next"'} if start + size < len(items) else {}
        return Reply(200, [shape(item) for item in items[start : start + size]], link)

    def create(self, request, repository):
        data = request.data
        if not data.get("title"):
            return error(422, "Validation Failed")
        labels = list(data.get("labels", ())) if self.world.may_label else []
        more = {"repository": repository.name, "author": self.world.login, "labels": labels, "indexed": False}
        return Reply(201, shapes.issue(self.base, self.world.add(data["title"], data.get("body"), **more)))

    def on_issue(self, request, issue, part):
        if issue.gone == "deleted":
            return error(410, "This issue was deleted")
        if issue.gone:
            location = f"{self.base}/repos/{issue.gone.replace('#', '/issues/')}{part or ''}"
            return error(301, "Moved Permanently", {"location": location})
        if part and request.verb == "GET":
            items, shape = (
                (issue.events, shapes.event) if part == "/events" else (issue.comments, shapes.comment)
            )
            return self.page(
                range(len(items)), lambda at: shape(self.base, issue, at), request.path, request.query
            )
        if part and issue.locked:
            return error(403, "Unable to create comment because issue is locked.")
        if part:
            issue.comments.append((self.world.login, request.data["body"]))
            return Reply(201, shapes.comment(self.base, issue, len(issue.comments) - 1))
        if request.verb == "PATCH":
            self.edit(issue, request.data)
        return Reply(200, shapes.issue(self.base, issue))

    def edit(self, issue, data):
        for key in ("title", "body", "labels"):
            setattr(issue, key, data.get(key, getattr(issue, key)))
        if data.get("state", issue.state) == issue.state:
            return  # A reason counts only with a change of state.
        if data["state"] == "closed":
            issue.close(data.get("state_reason", "completed"), by=self.world.login)
        else:
            issue.reopen(by=self.world.login)

    def search(self, query):
        self.world.searches += 1
        if self.world.searches > self.world.searches_a_minute:
            return spent_limit(seconds=60)
        parts = shlex.split(query["q"], posix=False)
        qualifiers = dict(part.split(":", 1) for part in parts if re.match(r"\w+:", part))
        terms = [part.strip('"') for part in parts if not re.match(r"\w+:", part)]
        if qualifiers.get("is") not in ("issue", "pull-request"):
            return error(422, "Query must include 'is:issue' or 'is:pull-request'")
        if qualifiers.get("repo") not in self.world.repositories or len(" ".join(terms)) > 256:
            return error(422, "Validation Failed")
        hits = [
            issue
            for issue in self.world.repository(qualifiers["repo"]).issues
            if issue.indexed
            and issue.pull_request == (qualifiers["is"] == "pull-request")
            and all(self.tokens(term) in self.tokens(f"{issue.title} {issue.body}") for term in terms)
        ]
        shown = [] if self.world.incomplete_search else hits[: int(query.get("per_page", 30))]
        items = [shapes.issue(self.base, issue, with_closed_by=False) | {"score": 1} for issue in shown]
        totals = {"total_count": len(hits), "incomplete_results": self.world.incomplete_search}
        return Reply(200, totals | {"items": items, "search_type": "lexical"})

    def tokens(self, text):
        return f" {' '.join(re.findall(_TOKENS[self.world.tokeniser], text.lower()))} "
