import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from fedgtv.data import Encoding, FederatedData
from fedgtv.data.targets import Target
from fedgtv.errors import FedGTVWarning, InputError

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "c": np.repeat(np.arange(6), 10),
        "stamp": 1.7e9 + RNG.normal(size=60),
        "gaps": np.where(np.arange(60) < 12, np.nan, RNG.normal(size=60)),
        "flat": 0.1,
        "sex": RNG.choice(["f", "m"], 60),
        "town": np.repeat(["w", "u", "v"], 20),
        "y": RNG.normal(50, 10, 60),
    }
)
DATA = FederatedData.from_frame(FRAME, "c", "y")


def fit(*parts, task=None):
    return Encoding.from_summaries([part.summary() for part in parts], task)


def expected_features():
    numbers = FRAME[["stamp", "gaps", "flat"]].assign(sex=FRAME["sex"] == "m")
    towns = pd.get_dummies(FRAME["town"], dtype=float)
    return np.hstack([np.nan_to_num(StandardScaler().fit_transform(numbers)), towns - towns.mean()])


@given(st.lists(st.integers(0, 3), min_size=6, max_size=6))
def test_federated_sums_standardise_as_the_pooled_table_would(nodes):
    encoding = fit(*(DATA.take(np.flatnonzero(np.equal(nodes, node))) for node in set(nodes)))
    rows, _ = DATA.encode(encoding)
    assert encoding.feature_names == ["stamp", "gaps", "flat", "sex=m", "town=u", "town=v", "town=w"]
    np.testing.assert_allclose(rows.X, expected_features(), atol=1e-5)
    np.testing.assert_allclose(rows.y, StandardScaler().fit_transform(FRAME[["y"]])[:, 0])
    np.testing.assert_allclose(encoding.decode(rows.y), FRAME["y"])


def test_nodes_that_read_their_own_tables_agree():
    frames = [FRAME[:10], FRAME[10:].rename(columns=str.upper).iloc[:, ::-1]]
    parts = [FederatedData.from_frame(frame, "c", "y") for frame in frames]
    encoding = fit(*parts)
    np.testing.assert_allclose(
        np.vstack([part.encode(encoding)[0].X for part in parts]), expected_features(), atol=1e-5
    )


def test_test_rows_do_not_shape_the_encoding():
    data = DATA.hold_out(0.3)
    assert fit(data).target.mean == pytest.approx(data.train.y.mean())
    assert fit(data).target.mean != pytest.approx(FRAME["y"].mean())


def test_a_stored_encoding_treats_new_rows_like_training_rows():
    encoding = Encoding.from_dict(json.loads(json.dumps(fit(DATA).to_dict())))
    assert encoding == fit(DATA)
    for rows in (FRAME.iloc[:, ::-1].astype(str).rename(columns=str.title), FRAME.iloc[:, 1:-1].to_numpy()):
        np.testing.assert_allclose(encoding.features(rows), expected_features(), atol=1e-5)
    with pytest.raises(InputError, match="lack 'town'"):
        encoding.features(FRAME.drop(columns="town"))


def test_a_category_first_seen_at_prediction_is_the_mean_with_a_warning():
    with pytest.warns(FedGTVWarning, match="never saw 'new' in column 'town'"):
        X = fit(DATA).features(FRAME[:2].assign(town=["new", "U"]))
    np.testing.assert_allclose(X[:, -3:], [[0, 0, 0], [2 / 3, -1 / 3, -1 / 3]])


@pytest.mark.parametrize(
    ("y", "task", "classes"),
    [
        (["yes", "no"] * 30, None, ["no", "yes"]),
        ([True, False] * 30, None, [False, True]),
        (["007", "010"] * 30, None, ["007", "010"]),
        (["3", "1", "10"] * 20, None, [1, 3, 10]),
        ([3, 1, 10] * 20, "regression", None),
        (list(range(30)) * 2, None, None),
        (list(range(30)) * 2, "classification", list(range(30))),
        ([0.5, 1.5] * 30, None, None),
    ],
)
def test_the_task_follows_the_target_and_labels_come_back_as_given(y, task, classes):
    data = FederatedData.from_frame(FRAME.assign(y=y), "c", "y", task=task)
    encoding = fit(data)
    assert encoding.classes == classes
    if classes:
        assert list(map(str, encoding.decode(data.encode(encoding)[0].y))) == list(map(str, y))


def test_a_label_that_training_never_saw_has_no_index():
    data = FederatedData.from_arrays([[1, 2]], [["a", "b"]], test=([[1, 2]], [["b", "z"]]))
    assert data.encode(fit(data))[1].y.tolist() == [1, -1]


def test_a_summary_holds_no_cell_of_a_numeric_column():
    released = json.dumps(DATA.summary())
    assert not any(repr(value) in released for value in [*FRAME["y"], *FRAME["stamp"]])


def test_arrays_pass_as_given():
    data = FederatedData.from_arrays([[[5.0, 7.0]]], [[9.5]])
    rows, _ = data.encode(fit(data))
    assert (rows.X.tolist(), rows.y.tolist()) == ([[5, 7]], [9.5])
    with pytest.raises(InputError, match=r"expected \(rows, 2\)"):
        fit(data).features([[1, 2, 3]])


@pytest.mark.parametrize(
    ("other", "task", "message"),
    [
        (FRAME.drop(columns="sex"), None, "only 1 of 2 nodes have the column 'sex'"),
        (FRAME.assign(sex=1), None, "a category on some nodes and a number on others"),
        (FRAME.assign(y="high"), None, "text on some nodes"),
        (FRAME, "classification", "needs class labels"),
    ],
)
def test_nodes_that_disagree_are_refused(other, task, message):
    with pytest.raises(InputError, match=message):
        fit(DATA, FederatedData.from_frame(other, "c", "y"), task=task)


def test_a_label_in_another_letter_case_is_its_class():
    assert Target(None, ["Sick", "Well"]).encode(np.array(["well", "Sick", "other"], object)).tolist() == [
        1,
        0,
        -1,
    ]
