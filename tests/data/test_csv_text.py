import csv
import io

import pandas as pd
from hypothesis import example, given
from hypothesis import strategies as st

from fedgtv.data.io.csv_text import read_csv, write_csv


def written(frame):
    stream = io.StringIO(newline="")
    write_csv(frame, stream)
    stream.seek(0)
    return stream


@given(st.lists(st.text("=+-@'\",;\t\r\n 0aé", max_size=5), min_size=1, max_size=6))
@example(["007", "NA", "", "'=1"])
def test_text_round_trips(cells):
    frame = read_csv(written(pd.DataFrame({"=name": cells, "n": 1})))
    assert frame["=name"].tolist() == cells


def test_formulas_become_text_and_numbers_stay_numbers():
    frame = pd.DataFrame({"id": ["=1+1", " @x", "-a", "-1.5"], "value": -2.5})
    assert list(csv.reader(written(frame)))[1:] == [
        [cell, "-2.5"] for cell in ["'=1+1", "' @x", "'-a", "-1.5"]
    ]


def test_a_cell_with_a_semicolon_is_quoted_for_locales_that_split_there():
    assert '"a;=1"' in written(pd.DataFrame({"id": ["a;=1"]})).read()
