"""Is an issue about the code of a finding that the library owns?"""

from auditbot.triage.matching.names import key_of, words_in
from auditbot.triage.matching.naming import by_error, by_hint, by_name
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.verdicts import NO, Level, Likeness, best, maybe, yes

FEW_SUBJECTS = 4  # with more, a report of one of them may well have another cause


def same_code(pair: Pair) -> Likeness:
    if _only_prepares(pair):
        return NO
    named = best(by_name(pair), _in_words(pair))
    verdict = best(with_same_cause(named, pair), by_culprit(pair), by_hint(pair), by_error(pair))
    if not (namesake := _longer_namesake(pair)):
        return verdict
    is_argument = any(mention.written in pair.report.keywords for mention in pair.mentions)
    return NO if is_argument else verdict.doubted(f"may mean `{namesake}`")


def _longer_namesake(pair: Pair) -> str | None:
    """Return another op whose name holds this one's, if that is here only a word or an argument."""
    report, written = pair.report, {key_of(mention.written) for mention in pair.mentions}
    if pair.has_file or pair.has_error:
        return None
    if not all(mention.is_plain or mention.written in report.keywords for mention in pair.mentions):
        return None
    others = (name for name in sorted(report.library_names) if key_of(name) not in pair.target.keys)
    return next((name for name in others if any(word in key_of(name) for word in written)), None)


def _only_prepares(pair: Pair) -> bool:
    """Whether it is just a line of a script whose traceback goes through another of the script's calls."""
    frames = {key_of(frame) for frame in pair.report.frames(pair.package)}
    is_in_script = pair.mentions and all(mention.passage.is_code for mention in pair.mentions)
    if not is_in_script or pair.has_file or pair.has_error or frames & pair.target.keys:
        return False
    return not frames.isdisjoint(map(key_of, pair.report.library_names))


def _in_words(pair: Pair) -> Likeness:
    """People say "box blur" for `RandomBoxBlur`. One such word would fit too many ops."""
    if pair.rivals or pair.names_other_ops:
        return NO
    for hint in pair.hints:
        if (
            hint.passage.is_title
            and " " in hint.written
            and key_of(hint.written) in pair.target.short_names.keys
        ):
            return yes(f'has "{hint.written}" in its title')
    return NO


def with_same_cause(verdict: Likeness, pair: Pair) -> Likeness:
    """Doubt an issue that names one of the subjects where it may have another cause than the finding."""
    target, report = pair.target, pair.report
    if verdict.level is not Level.YES or not target.function or pair.culprit_mentions or _file_lines(pair):
        return verdict
    named = {key_of(mention.written) for mention in pair.mentions}
    elsewhere = verdict.doubted(f"points at other code than `{target.function}`")
    if _is_part_of(named, target.function, *target.classes):
        return verdict
    if _is_part_of(named, target.path.stem):
        # An op has one speed, but it can fail in each of its methods.
        return elsewhere if report.methods and "speed" not in target.symptoms else verdict
    if len(target.subjects.keys) > FEW_SUBJECTS and len(named) == 1:
        return verdict.doubted(f"only that one of {len(target.subjects.keys)} ops")
    has_code = report.private_names or any(f"{pair.package}/" in path for _, path in report.files)
    return elsewhere if has_code and not report.is_tracker else verdict


def by_culprit(pair: Pair) -> Likeness:
    verdict = _culprit_named(pair)
    if verdict.level is not Level.YES or not pair.rivals or pair.in_title or pair.has_hint:
        return verdict
    target = pair.target
    passes_through = target.function in pair.report.frames(pair.package)[:-1]
    is_ambiguous = target.has_shared_name or (target.is_method and not pair.has_file)
    return verdict.doubted(f"is about `{pair.rivals[0]}`") if passes_through or is_ambiguous else verdict


def _culprit_named(pair: Pair) -> Likeness:
    target, found = pair.target, pair.culprit_mentions
    is_beside_file = not _file_lines(pair).isdisjoint(mention.passage.line for mention in found)
    # Files move between folders, so beside a rare function the file's own name is enough.
    if is_beside_file and (pair.has_file or not target.has_shared_name):
        return yes(f"points at `{target.function}` in {target.path.name}")
    if not found or target.has_shared_name:
        return NO
    # Without its underscore, a private name of one word is just that word.
    is_telling = len(words_in(target.function)) > 1 or any(m.written.startswith("_") for m in found)
    if target.is_private and not is_telling:
        return NO
    if target.is_private or any(mention.passage.is_title and not mention.is_plain for mention in found):
        return yes(f"names the culprit `{target.function}`")
    return NO if pair.rivals else maybe(f"names `{target.function}`")


def _file_lines(pair: Pair) -> set[int]:
    """Return the lines that name the culprit's file, in any folder."""
    name = pair.target.path.name
    return {passage.line for passage, path in pair.report.files if path.rpartition("/")[2] == name}


def _is_part_of(keys: set[str], *names: str) -> bool:
    return any(part in key for key in keys for part in map(key_of, names) if part)
