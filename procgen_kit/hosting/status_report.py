"""What the host tells each entrant about their own submissions."""

from procgen_kit.hosting.competition import Competition, Status, Submission
from procgen_kit.hosting.standings import game_scores, local_time, score_interval, standings
from procgen_kit.submission.status import StatusReport, SubmissionReport

_LOG_BYTES, _LOG_LINES = 6000, 40


def status_reports(competition: Competition) -> dict[str, str]:
    """Return each entrant's report as JSON. It holds nothing of a rival's but a count."""
    settings, table = competition.settings(), standings(competition)
    ahead = {each.id: place for place, each in enumerate(competition.queue())}
    ranked = sum(standing.rank is not None for standing in table)
    return {
        standing.entrant.id: StatusReport(
            title=settings.title,
            entrant=standing.entrant.name,
            rank=standing.rank,
            ranked=ranked,
            deadline=None if settings.deadline is None else local_time(settings.deadline),
            daily_quota=settings.daily_quota,
            submissions=[_report(competition, each, ahead) for each in standing.submissions],
        ).model_dump_json(indent=1)
        for standing in table
    }


def _report(competition: Competition, each: Submission, ahead: dict[int, int]) -> SubmissionReport:
    is_waiting, games = each.status == Status.waiting, game_scores(each)
    return SubmissionReport(
        tag=each.tag,
        commit=each.commit,
        received=local_time(each.received),
        status=each.status,
        detail=f"{ahead.get(each.id, 0)} ahead of it" if is_waiting else each.detail,
        score=score_interval(each),
        returns={game.name: game.returns for game in games},
        log=_end_of_log(competition, each) if each.status == Status.failed else "",
    )


def _end_of_log(competition: Competition, submission: Submission) -> str:
    try:
        with competition.log_file(submission).open("rb") as stream:
            stream.seek(max(0, stream.seek(0, 2) - _LOG_BYTES))
            return "\n".join(stream.read().decode(errors="replace").splitlines()[-_LOG_LINES:])
    except FileNotFoundError:
        return ""
