"""The parts of the GPU script, the most valuable first."""

from tuning import calibrate, counters, sanitizer
from tuning.gpu import instructions, lessons, random_schedules, side_by_side, test_runs, widget
from tuning.gpu.plan import Part

_TUNER, _TESTS = ("optuna", "sklearn"), ("pytest", "hypothesis")


def _tests(name, summary, seconds):
    return Part(name, summary, test_runs.cases_of(name), seconds, case_seconds=150, needs=_TESTS)


PARTS = {
    part.name: part
    for part in (
        Part(
            "instructions",
            "Each family of tensor-core instructions.",
            instructions.cases,
            240,
        ),
        Part(
            "targets",
            "Products, attention, convolution and a transpose beside their peers.",
            side_by_side.targets,
            seconds=480,
            case_seconds=150,
            needs=(*_TUNER, "torch"),
            is_one_table=True,
        ),
        Part("random", "Random programs under random schedules.", random_schedules.cases, 90, needs=_TESTS),
        _tests("handwritten", "Kernels in CUDA and PTX.", 150),
        _tests("export", "Exported launchers.", 60),
        _tests("streams", "Side streams, in CuPy and PyTorch.", 60),
        _tests("graphs", "Calls that are captured in CUDA graphs.", 60),
        Part("widget", "The times that the widget shows.", widget.cases, 90, needs=(*_TUNER, "ipywidgets")),
        Part(
            "lessons",
            "What the lessons say is faster.",
            lessons.cases,
            seconds=200,
            needs=(*_TUNER, *_TESTS, "ipywidgets", "nbformat"),
        ),
        Part(
            "irregular",
            "Scans, scatters, ragged loops and long rows beside their peers.",
            side_by_side.irregular,
            seconds=400,
            case_seconds=150,
        ),
        Part("calibration", "The schedules that the cost model is fitted to.", calibrate.cases, 240),
        _tests("tests", "Every other test that needs a GPU.", 400),
        Part(
            "sanitizer",
            "The simulator's faults beside compute-sanitizer's.",
            sanitizer.cases,
            seconds=300,
            case_seconds=200,
            needs=_TESTS,
            commands=(sanitizer.COMMAND,),
        ),
        Part("gallery", "The rest of the gallery beside its peers.", side_by_side.gallery, 400, needs=_TUNER),
        Part(
            "counters",
            "The profiler's counts beside Nsight Compute's.",
            counters.cases,
            seconds=240,
            commands=(counters.COMMAND,),
        ),
    )
}
