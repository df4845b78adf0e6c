import datetime

import numpy as np
import pandas as pd
import pytest

import jaxunlearn as ju
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.encoder import Encoder
from jaxunlearn.tables.reader import read_table

pa = pytest.importorskip("pyarrow")

SECONDS = np.random.default_rng(0).integers(-(10**9), 4 * 10**9, 200)
MOMENTS = pd.Series(pd.to_datetime([*SECONDS, 0, 12 * 3600, 951782400], unit="s"))
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d. %m. %Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y"]
DAYS += ["%B %d, %Y", "%b. %d %Y", "%A, %d %B %Y", "%d%b%Y", "%Y-%b-%d", "%Y年%m月%d日"]
TIMES = ["%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S.000000000", "%m/%d/%Y %I:%M:%S %p", "%B %d, %Y at %I:%M:%S\u202f%p"]
TIMES += ["%d.%m.%Y, %H:%M:%S", "%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%SZ"]


def read(values, earlier=None, **spelling):
    source = {"c": values, "other": range(len(values))} if isinstance(values, list | pd.Series | pa.Array) else values
    return read_table(source, expect=["c"], spelling=Spelling(**spelling)).feature("c", earlier).to_pylist()


@pytest.mark.parametrize("spelling", DAYS + TIMES)
def test_every_spelling_gives_the_moments_that_were_written(spelling):
    expected, written = (
        (MOMENTS if spelling in TIMES else MOMENTS.dt.floor("D")).tolist(),
        MOMENTS.dt.strftime(spelling),
    )
    assert read([*written, "", "N/A"]) == [*expected, None, None]
    if "%Y%m" not in spelling:
        assert read(written.str.replace(r"(?<![\d:.])0(?=\d)", "", regex=True).str.upper()) == expected


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "America/St_Johns"])
def test_a_zone_gives_the_same_instant(zone):
    moments = MOMENTS[SECONDS.argsort()[-50:]] + pd.Timedelta(microseconds=250)
    moments = moments.where(moments < "2037", moments - pd.Timedelta(days=365 * 70))
    local = moments.dt.tz_localize("UTC").dt.tz_convert(zone).reset_index(drop=True)
    written = local.dt.strftime("%d/%b/%Y:%H:%M:%S,%f %z").tolist()
    for values in (local, local.dt.as_unit("ns"), [each.isoformat() for each in local], written):
        assert read(values) == moments.tolist()


def test_the_types_of_every_format(tmp_path):
    moments = MOMENTS[:30].where(np.arange(30) % 2 == 0, MOMENTS[:30].dt.floor("D"))
    (frame := pd.DataFrame({"c": moments})).to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.to_csv(tmp_path / "t.csv")
    for source in (frame, frame.astype("category"), pa.table(frame), *tmp_path.iterdir()):
        assert read(source) == moments.tolist()
    day, moment = datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 5)
    assert read([day, moment]) == [datetime.datetime(2020, 1, 2), moment]
    assert read(pa.array([day], pa.date64())) == read(["2nd of January 2020"]) == [datetime.datetime(2020, 1, 2)]


def test_the_months_of_other_languages():
    spelt = ["1. MÄRZ 2021", "1. Ma\u0308rz 2021", "1er mars 2021", "1 de marzo de 2021", "1 mrt. 2021"]
    assert read(spelt) == [datetime.datetime(2021, 3, 1)] * 5
    assert [each.month for each in read(["3 juin 2021", "3 juil. 2021", "3 out 2021", "3 ago 2021"])] == [6, 7, 10, 8]


def test_times_of_day_and_periods():
    times = [datetime.time(0, 5), datetime.time(12, 30, 15), datetime.time(23, 0)]
    assert read(times) == read(["12:05 am", "12:30:15 P.M.", "23:00"]) == times
    assert read(["2024-04", "4/2024", "April 2024", "2024Q2", "Q2 2024"]) == [datetime.datetime(2024, 4, 1)] * 5
    assert read(["16:10", "4:3", "wide"]) == ["16:10", "4:3", "wide"]


@pytest.mark.parametrize(
    ("values", "options", "month"),
    [
        (["03/04/2021", "13/04/2021"], {}, 4),
        (["03/04/2021", "04/13/2021"], {}, 3),
        (["03/04/2021"], {"date_order": "mdy"}, 3),
        (["03/04/2021"], {"earlier": "dmy"}, 4),
        (["03/04/2021"], {"earlier": "dmy", "date_order": "mdy"}, 3),
        (["04/13/2021"], {"earlier": "dmy"}, 4),
        (["04/04/2021"], {}, 4),
    ],
)
def test_what_settles_the_order(values, options, month):
    assert read(values, **options)[0].month == month


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["2021-04-13", "03.04.2021"], {}, "row 2.*ambiguous.*--date-order"),
        (["13/04/2021", "04/13/2021", "14/04/2021"], {}, "row 2.*month first, but others"),
        (["04/13/2021"], {"date_order": "dmy"}, "date_order is dmy"),
        (["04/13/2021", "03/04/2021"], {"earlier": "dmy"}, "row 2.*the fitted table had the day first"),
        (["31/12/20", "30/12/20"], {"date_order": "dmy"}, "century"),
        (["3 Jan 2021", "4 Jan 21"], {}, "row 2.*century"),
        (["2021-02-28", "2021-02-27", "2021-02-29", "2021-03-01"], {}, "row 3.*does not exist"),
        (["30/04/2021", "31/04/2021"], {}, "row 2.*does not exist"),
        (["13/13/2021"], {}, "does not exist"),
        (["0/0/2021"], {}, "does not exist"),
        (["2021-01-01 13:00 AM"], {}, "not a time"),
        (["25:00"], {}, "does not exist"),
        (["2021-01-01 10:00 CST"], {}, "offset"),
        (["2021-01-01", "unknown"], {}, "row 2.*under missing"),
        (["1.5", "2021-01-05", "2.5"], {}, "row 2.*not a number"),
        (["never", "2021-01-05", "soon"], {}, "row 2.*most other values are not"),
        (["2021-01-01", "44197"], {}, "row 2.*not a date"),
    ],
)
def test_what_is_never_guessed(values, options, message):
    with pytest.raises(ju.InputError, match=message):
        read(values, **options)


def test_settings_hold_for_dates_too():
    assert read(["03/04/2021"], categorical=["c"]) == ["03/04/2021"]
    assert read(["2021-01-01", "0000-00-00"], missing=["0000-00-00"]) == [datetime.datetime(2021, 1, 1), None]


def test_a_date_is_encoded_as_its_standard_score():
    table, seconds = pa.table({"c": pa.array(MOMENTS, pa.timestamp("us"))}), MOMENTS.map(pd.Timestamp.timestamp)
    scores, fitted = (seconds - seconds.mean()) / seconds.std(ddof=0), Encoder.fit(table)
    np.testing.assert_allclose(fitted.encode(table)[:, 0], scores, atol=1e-13)
    np.testing.assert_allclose(fitted.encode_value("c", "29 Feb 2000"), scores[-1:], atol=1e-13)
