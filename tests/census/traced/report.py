"""Prints what the judge found in one half."""

import collections

from tests.census.traced.judge import RAISES, RIGHT, WRONG


def render(half, results):
    def each(field):
        return {result.name: x for result in results if (x := getattr(result, field))}

    def listed(field, spell=str):
        return [f"{name}: {spell(x)}" for name, x in each(field).items()]

    sections = {
        "Do not build or run": listed("broken"),
        "Not judged, as trace raises": listed("untraced"),
        "Labels that do not fit": listed("misfit"),
        "Tensors that trace gives no rule, which it cannot judge": listed("unseen", ", ".join),
        "Mistakes of trace, by the labels": mistakes(each("trace_by_labels")),
        "Mistakes of the defaults, by the labels": mistakes(each("defaults_by_labels")),
        "Mistakes of the defaults, by trace": mistakes(each("defaults")),
        "Trace, against model-labelled rules": figures(each("trace_by_labels")),
        "The defaults, against model-labelled rules": figures(each("defaults_by_labels")),
        "The defaults, against trace": figures(each("defaults")),
    }
    lines = []
    for title, body in sections.items():
        lines += [f"{title}:", *([f"  {line}" for line in body] or ["  none"]), ""]
    n = collections.Counter(score.outcome for score in each("defaults").values())
    lines.append(
        f"Of {len(results)} models in {half}, the defaults are right for {n[RIGHT]}, raise for"
        f" {n[RAISES]} and are silently wrong for {n[WRONG]}. {len(each('broken'))} do not run, and"
        f" trace raises for {len(each('untraced'))}."
    )
    return "\n".join(lines)


def mistakes(scores):
    for name, score in scores.items():
        if score.outcome != RIGHT:
            yield f"{name}: {score.error or WRONG}"
            yield from (f"  {pattern}: {mistake}" for pattern, mistake in score.wrong.items())


def figures(scores):
    if not scores:
        return
    groups = collections.defaultdict(list)
    for name, score in scores.items():
        groups[name.partition("/")[0]].append(score)
    every = list(scores.values())
    yield f"{'library':28} models  right  raises  silently wrong"
    for library, group in (groups | {"all": every}).items():
        n = collections.Counter(score.outcome for score in group)
        yield f"{library:28} {len(group):6} {n[RIGHT]:6} {n[RAISES]:7} {n[WRONG]:15}"
    yield (
        f"Of {sum(x.tensors for x in every)} tensors, {sum(x.open_tensors for x in every)} read the"
        f" raw input and may have either rule. {sum(x.tolerated for x in every)} of them, in"
        f" {sum(x.tolerated > 0 for x in every)} models, got the other one."
    )
    yield (
        f"{sum(x.split for x in every)} tensors, in {sum(x.split > 0 for x in every)} models,"
        " were split along their outputs as fused layers, which the judge cannot check."
    )
