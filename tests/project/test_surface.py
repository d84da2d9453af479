"""Every call that an earlier release accepted is still accepted, and means the same."""

import json

import pytest

from tests.release import problem, surface

each_release = pytest.mark.parametrize("release", problem.RELEASES, ids=lambda path: path.name)
# The defaults that CHANGELOG.md changes: keyword, then, now.
CHANGED = {("stochastic_rounding", "False"): "None"}


def test_the_first_release_is_pinned():
    assert problem.RELEASES[0].name == "release_1"


@each_release
def test_signatures_only_gain_optional_keywords(release):
    now = surface.signatures()
    for name, before in json.loads((release / "signatures.json").read_text()).items():
        before = [[x, kind, CHANGED.get((x, default), default)] for x, kind, default in before]
        assert [parameter for parameter in now[name] if parameter in before] == before, name
        positional = [parameter for parameter in before if parameter[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        added = [parameter for parameter in now[name] if parameter not in before]
        assert all(default is not None or kind == "VAR_KEYWORD" for _, kind, default in added), name


@each_release
def test_muon_parity_keeps_its_flags_and_their_defaults(release):
    assert json.loads((release / "flags.json").read_text()).items() <= surface.flags().items()
