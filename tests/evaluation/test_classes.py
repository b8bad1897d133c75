"""Which of a model's classes a data set's are."""

import pytest

from weldnn import InputError
from weldnn.evaluation.classes import category_of, match_classes
from weldnn.evaluation.truth import Category, Truth


def folders(*names):
    return Truth("set", list(map(category_of, names)), {"": [{"category_id": n} for n in range(len(names))]})


def coco(names):
    truth = folders(*names.values())
    truth.categories, truth.numbers = [Category(name, number) for number, name in names.items()], "ids"
    return truth


def yolo(*numbers):
    categories = [Category(number=n) for n in range(max(numbers) + 1)]
    return Truth("set", categories, {"": [{"category_id": n} for n in numbers]}, numbers="classes")


def unnamed(count):
    return list(map(str, range(count)))


PETS = coco({1: "cat", 2: "dog", 5: "guinea pig"})
IMAGENET = ["tench, Tinca tinca", "crane", "Cardigan, Cardigan Welsh corgi", "crane", "cardigan"]
FILES = folders("n00000001_tench", "n00000002_crane", "n00000003_Cardigan", "n00000004_crane", "n00000005_cardigan")


@pytest.mark.parametrize(
    ("truth", "labels", "rule", "classes", "certain"),
    [
        (folders("Hot_Dog", "pizza"), ["pizza", "taco", "hot dog"], "name", [2, 0], True),
        (folders("cafe\u0301", "tea"), ["tea", "café"], "name", [1, 0], True),
        (folders("Cardigan", "cardigan", "tinca-tinca"), IMAGENET, "name", [2, 4, 0], True),
        (folders("n00000002", "n00000009"), ["n00000009 crane", "n00000002 crane"], "name", [1, 0], True),
        (folders("1", "2"), ["2", "1"], "name", [1, 0], True),
        (PETS, ["N/A", "cat", "dog", "N/A", "N/A", "guinea pig"], "name", [1, 2, 5], True),
        (PETS, ["guinea pig", "dog", "cat"], "name", [2, 1, 0], True),
        (PETS, ["cat", "dog", "cavy"], "order", [0, 1, 2], False),
        (PETS, ["N/A", "cat", "dog", "N/A", "N/A", "cavy"], "number", [1, 2, 5], False),
        (PETS, unnamed(3), "order", [0, 1, 2], False),
        (PETS, unnamed(4), "order", [1, 2, 3], False),
        (PETS, unnamed(6), "number", [1, 2, 5], False),
        (FILES, IMAGENET, "order", [0, 1, 2, 3, 4], False),
        (folders("n00000001", "n00000002"), ["tench", "crane"], "order", [0, 1], False),
        (yolo(0, 1), ["cat", "dog", "cavy"], "number", [0, 1], False),
        (yolo(0, 1), ["background", "cat", "dog"], "order", [1, 2], False),
        (yolo(0, 1), [], "number", [0, 1], False),
        (folders("10", "7"), unnamed(20), "number", [10, 7], False),
    ],
)
def test_the_one_reading_is_taken_and_any_doubt_is_told(truth, labels, rule, classes, certain):
    matching = match_classes(truth, labels, None)
    assert (matching.rule, list(matching.classes.values())) == (rule, classes)
    assert not matching.doubt if certain else matching.doubt.startswith(f"assuming --match {rule}: ")


@pytest.mark.parametrize(
    ("truth", "labels", "advice"),
    [
        (folders(*sorted(unnamed(11))), unnamed(11), "--match number, --match order"),  # 10 sorts before 2.
        (PETS, ["dog", "cat", "cavy"], "'guinea pig'. Give --labels with the same names, --match name, or"),
        (PETS, ["chat", "chien", "cobaye"], "--match order"),
        (coco({1: "person"}), unnamed(80), "have no names"),
        (folders("crane", "tench"), IMAGENET, "no one label of the model is 'crane'"),
        (PETS, [], "--match number, --match order"),
        (yolo(0, 2), unnamed(2), "cannot tell"),
        (FILES, IMAGENET[::-1], "cannot tell"),
        (folders("train", "val"), ["cat", "dog"], "--annotations none"),
    ],
)
def test_what_is_unclear_is_refused(truth, labels, advice):
    with pytest.raises(InputError, match=advice):
        match_classes(truth, labels, None)


def test_a_given_rule_is_followed_if_it_fits():
    assert match_classes(PETS, ["dog", "cat", "cavy"], "order") == ("order", {0: 0, 1: 1, 2: 2}, "")
    with pytest.warns(RuntimeWarning, match="'cat', 'guinea pig', so those are left out"):
        assert match_classes(PETS, ["dog"], "name").classes == {1: 0}
    for rule, fault in ("number", "0 to 4, and not 'guinea pig'"), ("order", "3 classes"), ("name", "no names"):
        with pytest.raises(InputError, match=fault):
            match_classes(PETS, unnamed(5), rule)
