import numpy as np
import pandas as pd
import pytest

from fedgtv.data import FederatedData
from fedgtv.errors import InputError


def table(**columns):
    return pd.DataFrame({"c": list("ab") * 6, "x": np.arange(12.0), "y": np.arange(12) / 4} | columns)


def split(frame, **options):
    return FederatedData.from_frame(frame, "c", "y", **options)


def kinds(data):
    return {column.name: column.kind for column in data.layout.columns}


def test_dates_ids_and_free_text_are_left_out_with_a_note_unless_listed():
    frame = table(day=pd.date_range("2024-01-01", periods=12), user_id=range(12), text=list("abcdefghijkl"))
    data = split(frame)
    assert kinds(data) == {"x": "number"}
    assert [note.split(":")[0] for note in data.notes] == [
        f"Left out column {name!r}" for name in frame.columns[3:]
    ]
    listed = split(frame, features=["Day", "user id", "text"])
    assert kinds(listed) == {"day": "date", "user_id": "number", "text": "category"}


def test_codes_become_categories_on_request():
    assert kinds(split(table(zip=[10, 20, 30] * 4), categorical="zip"))["zip"] == "category"


def test_numbers_with_leading_zeros_are_codes_unless_listed():
    frame = table(zip=["00120", "33100"] * 6)
    assert "'zip': it looks like an id or a code" in split(frame).notes[0]
    assert split(frame, features="zip").train.X[0, 0] == 120
    assert split(frame, categorical="zip").layout.columns[1].levels == ("00120", "33100")


def test_durations_count_in_days():
    assert set(split(table(x=pd.Timedelta(hours=36))).train.X.ravel()) == {1.5}


def test_the_users_markers_are_missing_cells():
    data = split(table(x=[-999, 1] * 6, z=["refused", "2"] * 6), missing=[-999, "refused"])
    np.testing.assert_array_equal(data.train.X, [[np.nan, np.nan]] * 6 + [[1, 2]] * 6)


def test_rows_without_a_target_are_left_out_and_their_client_stays():
    data = split(table(y=[np.nan, 1.5] * 6))
    assert (data.counts.tolist(), data.train.X[:, 0].tolist()) == ([0, 6], [1, 3, 5, 7, 9, 11])
    assert data.notes == [
        "Left out 6 of 12 rows that have no 'y', first row 0.",
        "The clients 'a' have no rows.",
    ]


@pytest.mark.parametrize("twin", ["SITE 1", "site\u00a01", "site 1.", "site 1.0", "site \uff11"])
def test_ids_that_look_alike_stay_apart_with_a_note(twin):
    data = split(table(c=["site 1", twin, "site 10"] * 4))
    assert data.n_clients == 3
    assert "look alike" in data.notes[0]
    assert "site 10" not in data.notes[0]


def test_groups_and_attributes_from_columns():
    data = split(
        table(sector=["public", "private"] * 6, lat=["60,5", ""] + ["", "61"] * 5),
        group="sector",
        attributes=["lat"],
    )
    assert (data.groups.tolist(), data.attributes["lat"].tolist()) == (["public", "private"], [60.5, 61])
    assert kinds(data) == {"x": "number"}


def test_groups_and_attributes_from_a_table_of_clients(write):
    path = write("C;lat;zip;sector\n9;1,5;001;x\n2;61,25;002;private\n1;60,5;003;public\n")
    data = split(table(c=[1, 2] * 6), group="sector", attributes=path)
    assert (data.client_ids, data.groups.tolist()) == ([1, 2], ["public", "private"])
    assert data.attributes[["lat", "zip"]].to_dict("list") == {"lat": [60.5, 61.25], "zip": ["003", "002"]}


def test_a_split_by_time_holds_out_each_clients_latest_rows():
    frame = table(day=[f"{day}/01/2024" for day in range(20, 8, -1)])
    data = split(frame, test_share=1 / 3, time="day")
    assert data.test.X[:, 0].tolist() == [2, 0, 3, 1]


def test_the_users_frame_is_left_as_it_was():
    frame = table(x=["1,5", "-9"] * 6).set_index("c")
    before = frame.copy()
    split(frame, decimal=",", missing=["-9"])
    pd.testing.assert_frame_equal(frame, before)
    assert frame.attrs == {}


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (table(), {"features": ["y"]}, "both the target and a feature"),
        (table(), {"group": "x"}, "differs from the earlier '0.0' of client 'a'"),
        (table(g=["u", None] * 6), {"group": "g"}, "no group for the clients 'b'"),
        (table(), {"attributes": pd.DataFrame({"c": ["a"], "z": [1]})}, "no row for the clients 'b'"),
        (table(lat=1), {"attributes": "latt"}, "did you mean 'lat'"),
        (table(), {"features": 3}, "unknown column 3"),
        (table(x=b"\xff"), {}, "'x' holds binary data"),
        (table(c=[[1]] * 12), {}, "one client id a row"),
        (table(y=np.nan), {}, "missing in every row"),
        (table(y=["u", "v"] * 6), {"task": "regression"}, "'u' in column 'y', row 0, is not a number"),
        (table(), {"task": "regresion"}, "did you mean 'regression'"),
        (table(t=[1, None] * 6), {"time": "t"}, "needs every time"),
        (table(), {"test_share": 20}, "below 1"),
        (table(), {"day_first": "no"}, "day_first must be true or false"),
        (table(), {"test_share": 0.5, "seed": "one"}, "seed must be a whole number"),
        (table(c=[1, "1"] * 6), {}, "two clients have the id '1'"),
        (table().drop(columns="x"), {}, "no feature column"),
        (pd.DataFrame({"c": 1, "x": range(1001), "y": 0.5}), {"categorical": "x"}, "the limit is 1,000"),
        ("table.csv", {}, "read_table reads files"),
    ],
)
def test_a_rejection_names_its_cause(frame, options, message):
    with pytest.raises(InputError, match=message):
        split(frame, **options)


def test_a_column_that_numbers_the_rows_is_left_out_whatever_its_name():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"c": 1, "Nr": 1001 + random.permutation(120), "x": random.integers(120, size=120), "y": 0.5}
    )
    assert split(frame).layout.left_out == ("Nr",)
