"""Stored things as the JSON that GitHub sends."""

_TIME = "2026-01-01T00:00:00Z"
_USER_LINKS = (
    "avatar events followers following gists html organizations received_events repos starred subscriptions"
)
_REPOSITORY_LINKS = (
    "archive assignees blobs branches clone collaborators comments commits compare contents contributors "
    "deployments downloads events forks git git_commits git_refs git_tags hooks issue_comment issue_events "
    "issues keys labels languages merges milestones mirror notifications pulls releases ssh stargazers "
    "statuses subscribers subscription svn tags teams trees"
)
_REPOSITORY_COUNTS = (
    "forks forks_count network_count open_issues open_issues_count size stargazers_count subscribers_count "
    "watchers watchers_count"
)


def user(base, login):
    url = f"{base}/users/{login.replace('[', '%5B').replace(']', '%5D')}"
    kind = "Bot" if login.endswith("[bot]") else "User"
    fixed = {"id": 1, "node_id": "U", "gravatar_id": "", "site_admin": False}
    return {
        "login": login,
        "url": url,
        "type": kind,
        **fixed,
        **{f"{k}_url": url for k in _USER_LINKS.split()},
    }


def repository(base, stored, *, push):
    owner, _, name = stored.name.partition("/")
    url = f"{base}/repos/{stored.name}"
    return {
        **{f"{key}_url": url for key in _REPOSITORY_LINKS.split()},
        **dict.fromkeys(_REPOSITORY_COUNTS.split(), 0),
        **dict.fromkeys(("private", "fork", "disabled"), False),
        **dict.fromkeys(("has_projects", "has_wiki", "has_pages", "has_discussions"), False),
        **dict.fromkeys(("description", "homepage", "language", "license")),
        **dict.fromkeys(("created_at", "updated_at", "pushed_at"), _TIME),
        "id": stored.id,
        "node_id": "R",
        "name": name,
        "full_name": stored.name,
        "owner": user(base, owner),
        "url": url,
        "html_url": f"{base}/{stored.name}",
        "default_branch": "main",
        "has_issues": stored.has_issues,
        "archived": stored.archived,
        "permissions": {"admin": False, "pull": True, "push": push},
    }


def issue(base, stored, *, with_closed_by=True):
    url = f"{base}/repos/{stored.repository}/issues/{stored.number}"
    page = f"{base}/{stored.repository}/{'pull' if stored.pull_request else 'issues'}/{stored.number}"
    closed_at = stored.closed_at and stored.closed_at.strftime("%Y-%m-%dT%H:%M:%SZ")
    data = {
        "id": stored.number,
        "node_id": "I",
        "number": stored.number,
        "url": url,
        "html_url": page,
        "repository_url": f"{base}/repos/{stored.repository}",
        **{f"{key}_url": f"{url}/{key}" for key in ("comments", "events", "labels")},
        "title": stored.title,
        "body": stored.body,
        "user": user(base, stored.author),
        "author_association": "NONE",
        "labels": [{"name": name} for name in stored.labels],
        "state": stored.state,
        "state_reason": stored.state_reason,
        "locked": stored.locked,
        "assignee": None,
        "milestone": None,
        "comments": len(stored.comments),
        "created_at": _TIME,
        "updated_at": _TIME,
        "closed_at": closed_at,
    }
    if with_closed_by:
        data["closed_by"] = stored.closed_by and user(base, stored.closed_by)
    if stored.pull_request:
        links = dict.fromkeys(("url", "html_url", "diff_url", "patch_url"), page)
        data["pull_request"] = links | {"merged_at": closed_at if stored.merged else None}
    return data


def comment(base, stored, position):
    author, text = stored.comments[position]
    url = f"{base}/repos/{stored.repository}/issues/{stored.number}"
    links = dict.fromkeys(("url", "html_url", "issue_url"), url)
    times = dict.fromkeys(("created_at", "updated_at"), _TIME)
    return {"id": position + 1, "node_id": "C", "user": user(base, author), "body": text, **links, **times}


def event(base, stored, position):
    actor, what = stored.events[position]
    empty = dict.fromkeys(("commit_id", "commit_url", "performed_via_github_app"))
    fixed = {"id": position + 1, "node_id": "E", "url": base, "created_at": _TIME}
    return {"event": what, "actor": user(base, actor), **fixed, **empty}
