import numpy as np
import pytest

from tests.helpers import blobs
from tf_equivariant.features.preprocessing import Space
from tf_equivariant.labelling import learner as learners
from tf_equivariant.labelling.learner import Known, Learner

VALUES, KINDS = blobs(300, classes=4)


@pytest.fixture(scope="module")
def learner():
    return Learner(Space.fit(VALUES, 8).project(VALUES))


def known(rows, bulk=(), rejected=None, changes=None):
    classes, in_bulk = np.full(len(KINDS), -1), np.isin(np.arange(len(KINDS)), bulk)
    classes[rows] = KINDS[rows]
    for row, label in (changes or {}).items():
        classes[row] = label
    return Known(classes, in_bulk, rejected or {})


def test_with_no_labels_it_suggests_every_kind_and_predicts_nothing(learner):
    fit = learner.fit(known([]))
    assert {*KINDS[fit.suggested[:4]]} == {0, 1, 2, 3} and (fit.predicted == -1).all()


@pytest.mark.parametrize("rows", [[0], [0, 1]])
def test_the_surest_predictions_are_right_from_the_first_label(learner, rows):
    fit = learner.fit(known(rows))
    members = np.flatnonzero(fit.predicted == 0)
    assert (KINDS[members[np.argsort(-fit.confidence[members])[:30]]] == 0).all()
    assert KINDS[fit.suggested[0]] not in rows and fit.recall == [None] * len(rows)


def test_a_class_that_dominates_the_set_keeps_its_members():
    kinds = np.repeat([0, 1, 2], [900, 50, 50])
    random = np.random.default_rng(0)
    values = random.normal(size=(1_000, 100)) + 0.8 * random.normal(size=(3, 100))[kinds]
    classes = np.full(1_000, -1)
    labelled = np.r_[:20, 900:903, 950:953]
    classes[labelled] = kinds[labelled]
    points = Space.fit(np.float32(values), 100).project(np.float32(values))
    fit = Learner(points).fit(Known(classes, np.zeros(1_000, bool), {}))
    assert np.mean(fit.predicted[:900] == 0) > 0.95 and np.mean(fit.predicted[900:] > 0) > 0.8


def test_rejections_bar_their_images_and_teach_of_similar_ones(learner):
    before, strangers = learner.fit(known([0, 1])), np.flatnonzero(KINDS == 2)
    wrong = before.predicted[strangers[0]]
    after = learner.fit(known([0, 1], rejected={wrong: strangers[:5]}))
    assert (after.predicted[strangers[:5]] != wrong).all()
    assert (after.predicted[strangers] == wrong).sum() < (
        before.predicted[strangers] == wrong
    ).sum() / 2


@pytest.mark.parametrize("most", [40, 5_000])
def test_a_wrong_label_is_disputed_and_bulk_labels_do_not_count_in_recall(
    learner, monkeypatch, most
):
    monkeypatch.setattr(learners, "_MAX_FITTED", most)
    fit = learner.fit(known(np.arange(300), bulk=np.arange(11, 300), changes={0: 1, 201: 3}))
    assert {*fit.disputed} == {0, 201} and not len(fit.suggested)
    assert fit.recall == [1, 0.75, 1, 1]
