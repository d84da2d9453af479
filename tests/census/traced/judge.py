"""Scores the defaults against what `trace` saw, and both against a model's labels."""

import dataclasses
import re

from tests.census.traced import twins, verdict

RIGHT, RAISES, WRONG = "right", "raises", "silently wrong"


@dataclasses.dataclass
class Score:
    error: str | None = None
    wrong: dict = dataclasses.field(default_factory=dict)  # the mistake, for each pattern of names
    tensors: int = 0  # those judged, without vectors
    open_tensors: int = 0  # those of them that may have either rule
    tolerated: int = 0  # those of them that got the other one
    split: int = 0  # those that were split along their outputs, where the judge sees one matrix

    @property
    def outcome(self):
        return RAISES if self.error else WRONG if self.wrong else RIGHT


@dataclasses.dataclass
class Result:
    name: str
    broken: str | None = None  # why the model does not build or run
    untraced: str | None = None  # why `trace` raised
    misfit: str | None = None  # why its labels do not fit it
    unseen: list = dataclasses.field(default_factory=list)  # tensors that it gives no rule
    defaults: Score | None = None  # against the trace
    trace_by_labels: Score | None = None
    defaults_by_labels: Score | None = None


def examine(name, specimen):
    try:
        model = twins.of(specimen.build())
        model.run()
    except Exception as error:
        return Result(name, broken=summary(error))
    result = Result(name)
    try:
        routes = model.routes({"*": "adamw"})
        seen, traced = verdict.from_decisions(model.decisions(), routes), model.trace()
    except Exception as error:
        result.untraced = summary(error)
        result.trace_by_labels = Score(result.untraced)  # With labels or without, that is a miss.
        return result
    result.unseen = sorted({pattern(x) for x in verdict.tensors(routes) if x not in seen})
    result.defaults = score(model, None, seen)
    if specimen.labels:
        try:
            labels = verdict.from_labels(specimen.labels, routes, model.outputs_first)
        except (LookupError, ValueError) as error:
            result.misfit = summary(error)
        else:
            result.trace_by_labels = score(model, traced, labels)
            result.defaults_by_labels = score(model, None, labels)
    return result


def score(model, rules, verdicts):
    try:
        routes = model.routes(rules)
    except ValueError as error:
        return Score(summary(error))
    found = Score()
    for name, wanted in verdicts.items():
        route = routes[name]
        if wanted.allows(route):
            found.split += wanted.is_split_by(route)
        else:
            got = verdict.describe(route.matrices) if route.rule == "muon" else route.rule
            mistake = f"{route.shape} got {got} ({route.reason}), wants {wanted}"
            found.wrong.setdefault(pattern(name), mistake)
        found.tensors += not verdict.is_vector(route.shape)
        found.open_tensors += wanted.either
        found.tolerated += wanted.either and (route.rule == "muon") != bool(wanted.view)
    return found


def pattern(name):
    return re.sub(r"(?<=[._/])\d+\b", "*", name)


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
