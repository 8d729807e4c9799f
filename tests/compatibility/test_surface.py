from tests.compatibility.surface import pinned, surface


def test_nothing_public_is_removed_renamed_moved_or_given_another_default():
    assert sorted(pinned() - surface()) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(surface() - pinned()) == [], "If that is meant, run: python -m tests.compatibility.surface"
