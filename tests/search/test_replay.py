import gzip
import itertools
import threading

import numpy as np
import optuna
import pandas as pd
import pytest

import workbench as wb


def bowl(threads, tile, layout):
    """Fastest, at 1 ms, with 128 threads, a tile of 3 and the layout "b"."""
    return 1 + np.log2(threads / 128) ** 2 + 0.3 * abs(tile - 3) + {"a": 0.5, "b": 0, "c": 2}[layout]


@pytest.fixture(scope="module")
def table():
    configs = itertools.product([16, 32, 64, 128, 256, 512, 1024], range(1, 13), "abc")
    rows = [(*config, bowl(*config)) for config in configs if config[0] * config[1] <= 4096]
    frame = pd.DataFrame(rows, columns=["threads", "tile", "layout", "time_ms"])
    frame.loc[(frame.threads == 16) & (frame.tile > 6), "time_ms"] = np.nan
    return frame


def test_it_finds_the_optimum_of_a_smooth_space_in_a_seventh_of_its_points(table):
    for seed in range(3):
        result = wb.replay(table, trials=30, seed=seed)
        assert result.config == {"threads": 128, "tile": 3, "layout": "b"}
        assert result.time_ms == result.study.best_value == 1
        assert not hasattr(result, "best")


def test_rows_are_distinct_rows_of_the_table(table):
    frame = wb.replay(table, trials=40, seed=1).frame
    assert len(frame.drop_duplicates(["threads", "tile", "layout"])) == 40
    joined = frame.merge(table, on=["threads", "tile", "layout"], validate="1:1")
    np.testing.assert_array_equal(joined.time_ms_x, joined.time_ms_y)
    assert len(joined) == 40


def test_a_seed_fixes_the_search_whatever_the_order_of_rows(table):
    first, again = (
        wb.replay(variant, trials=15, seed=3).frame for variant in (table, table.sort_values("time_ms"))
    )
    pd.testing.assert_frame_equal(first, again)
    assert not first.equals(wb.replay(table, trials=15, seed=4).frame)


def test_times_that_were_not_paid_for_do_not_steer_it(table):
    seen = wb.replay(table, trials=15, seed=0).frame
    paid = table.set_index(["threads", "tile", "layout"]).index.isin(seen.iloc[:, :3].apply(tuple, axis=1))
    altered = table.assign(time_ms=table.time_ms.where(paid, 0.001))
    pd.testing.assert_frame_equal(wb.replay(altered, trials=15, seed=0).frame, seen)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: None,
        lambda: optuna.samplers.TPESampler(seed=0),
        lambda: optuna.samplers.GridSampler({"x": [1, 2, 3], "y": [1, 2]}),
        lambda: optuna.samplers.BruteForceSampler(seed=0),
    ],
)
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_any_sampler_exhausts_a_space_with_holes_and_failures(sampler):
    table = pd.DataFrame({"x": [1, 1, 2, 3, 3], "y": [1, 2, 1, 1, 2], "time_ms": [3, None, 2, 5, 4]})
    result = wb.replay(table, trials=25, sampler=sampler())
    assert len(result.frame) == len(result.study.trials) == 5
    assert sorted(result.frame.status) == ["failed: no time was recorded", *["ok"] * 4]
    assert result.config == result.study.best_params == {"x": 2, "y": 1}
    assert result.exhausted and "the space is exhausted" in str(result)


def test_a_good_cost_model_is_followed_from_the_first_trial(table):
    result = wb.replay(table.assign(predicted_ms=table.time_ms * 0.4), trials=3, seed=0)
    assert result.trials[0].time_ms == 1


def test_a_cost_model_that_is_wrong_about_a_knob_is_corrected(table):
    fooled = table.time_ms * table.layout.map({"a": 0.4, "b": 1.1, "c": 0.25})
    for seed in range(3):
        result = wb.replay(table.assign(predicted_ms=fooled), trials=20, seed=seed)
        assert result.trials[0].config["layout"] != "b"
        assert result.time_ms == 1


def test_predictions_that_are_the_times_are_not_used(table):
    plain, doubled = (
        wb.replay(variant, 10, 0).frame for variant in (table, table.assign(predicted_ms=table.time_ms))
    )
    pd.testing.assert_frame_equal(plain, doubled)


def test_the_stop_event_and_ctrl_c_keep_the_trials_so_far(table):
    stop = threading.Event()
    stopped = wb.replay(table, seed=0, stop=stop, on_trial=lambda trial: trial.number == 3 and stop.set())
    assert (len(stopped.frame), stopped.stop_reason) == (4, "it was stopped")

    def interrupt(trial):
        if trial.number == 5:
            raise KeyboardInterrupt

    interrupted = wb.replay(table, seed=0, on_trial=interrupt)
    assert (len(interrupted.frame), interrupted.stop_reason) == (6, "it was interrupted")
    assert interrupted.time_ms == interrupted.frame.time_ms.min()


def test_a_table_of_failures_is_an_error():
    with pytest.raises(wb.Error, match="none of the 2 candidates is valid"):
        wb.replay(pd.DataFrame({"x": [1, 2], "time_ms": [np.nan, np.nan]}))


@pytest.mark.parametrize(
    "option",
    [
        {"trials": -1},
        {"trials": 2.5},
        {"trials": None},
        {"seed": "a"},
        {"sampler": "tpe"},
        {"timeout": np.nan},
    ],
)
def test_bad_options_are_named(table, option):
    with pytest.raises(wb.Error, match=f"{next(iter(option))}="):
        wb.replay(table, **option)


def test_plots_say_where_their_times_come_from_and_leave_no_figure_open(table):
    import matplotlib.pyplot as plt

    odd = table.assign(predicted_ms=table.time_ms * 2, time_source="measured on the $X^$")
    result, before = wb.replay(odd, trials=30, seed=0), plt.get_fignums()
    history, heatmap = result.plot(), result.plot_heatmap("threads", "tile")
    for figure in (history, heatmap, result.plot_importance(), result.plot_predictions()):
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert any("measured on" in axes.get_xlabel() + axes.get_ylabel() for axes in figure.axes)
    assert plt.get_fignums() == before
    np.testing.assert_array_equal(
        history.axes[0].lines[1].get_ydata(), result.frame.time_ms.fillna(np.inf).cummin()
    )
    assert heatmap.axes[0].images[0].get_array().min() == result.time_ms
    with pytest.raises(wb.Error, match="did you mean 'tile'"):
        result.plot_heatmap("tiles", "threads")


def test_a_value_that_always_fails_is_a_blank_row_of_the_heat_map():
    table = pd.DataFrame({"x": [1, 2, 1, 2], "y": [1, 1, 3, 3], "time_ms": [1, 2, np.nan, np.nan]})
    (image,) = wb.replay(table).plot_heatmap("x", "y").axes[0].images
    assert image.get_array().mask.tolist() == [[False, False], [True, True]]


def test_the_knob_that_matters_comes_first(table):
    result = wb.replay(table.assign(time_ms=1.0 + table.tile), 25, sampler=optuna.samplers.RandomSampler(0))
    assert next(iter(result._plots().importances())) == "tile"


def test_names_are_escaped_in_html():
    page = wb.replay(pd.DataFrame({"<b>": ["<script>", "y"], "time_ms": [1, 2]}))._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


def test_one_slow_trial_is_marked_at_the_edge_of_the_history():
    times = pd.DataFrame({"x": range(5), "time_ms": [0.3, 0.4, 0.5, 0.7, 133]})
    [axes] = wb.replay(times, trials=5).plot().axes
    assert axes.get_ylim()[1] < 1 and axes.get_title() == "Replaying the table"
    assert [len(line.get_xdata()) for line in axes.lines if line.get_label() == "over 5 ms"] == [1]


def test_knobs_in_the_index_are_knobs():
    times = pd.DataFrame({"x": [1, 1, 2, 2], "y": list("abab"), "time_ms": [4.0, 3.0, 1.0, 2.0]})
    for indexed in (times.set_index("x"), times.groupby(["x", "y"]).min(), times.set_index("x", drop=False)):
        result = wb.replay(indexed, trials=4)
        assert (result.config, result.time_ms) == ({"x": 2, "y": "a"}, 1.0)


def test_a_path_may_start_at_home_and_a_damaged_archive_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    archive = gzip.compress(b"x,time_ms\n1,2.5\n")
    (tmp_path / "good.csv.gz").write_bytes(archive)
    (tmp_path / "bad.csv.gz").write_bytes(archive[:10] + b"\xff" * 20)
    assert wb.replay("~/good.csv.gz").time_ms == 2.5
    with pytest.raises(wb.Error, match=r"bad\.csv\.gz.*decompressing"):
        wb.replay("~/bad.csv.gz")
