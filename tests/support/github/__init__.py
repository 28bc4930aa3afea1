"""A stand-in for GitHub on loopback, and stories that are told against it.

It has the habits that make bots file duplicates: cursor paging, pull requests mixed into lists, an
Action's token, writes that succeed and then answer 502 or hang, both kinds of rate limit, moved, deleted
and locked issues, a search that lags, and the size limits. The `story` fixture hides any real token.
"""
