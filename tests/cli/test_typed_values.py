"""A word on the command line gets the type that its parameter means."""

import enum
from typing import Literal

import pytest

import workbench as wb
from workbench.cli.options import parse
from workbench.cli.program_arguments import read_arguments

Mode = enum.Enum("Mode", {"FAST": "f", "EXACT": "e"})


@wb.program
def options(
    X,
    on=True,
    *,
    negate=False,
    power=1,
    eps=1e-5,
    name="relu",
    window=(1, 1),
    flags=(True,),
    mode=Mode.FAST,
    free=None,
    count: "int | None" = None,
    order: Literal["row", "column"] = "row",
    pair: tuple[int, bool] = (1, True),
):
    raise NotImplementedError("only its signature is read")


def read(word):
    args, constants = read_arguments(options, parse(["tune", "options", "8", word]).arguments)
    return next(iter(constants.values()), args[1])


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("negate=false negate=FALSE negate=False negate=0 negate=no on=0 on=off false free=false", False),
        ("negate=true negate=1 negate=yes on=1 1 free=True", True),
        ("power=-2 power=-02 count=-2 free=-2", -2),
        ("power=0.5 eps=.5 free=5e-1", 0.5),
        ("eps=2", 2.0),
        ("eps=-inf free=-inf power=-inf", -float("inf")),
        ("name=1 free='1'", "1"),
        ("name=false free='false'", "false"),
        ("name=none", "none"),
        ("free=a#1 name=a#1", "a#1"),
        ("free=none count=None eps=none name=None", None),
        ("window=3,-3 window=(3,-3) window=[3,-3] free=3,-3", (3, -3)),
        ("window=3x5", (3, 5)),
        ("window=3 window=3,", (3,)),
        ("flags=false,1 flags=(false,true) free=false,true", (False, True)),
        ("pair=2,no", (2, False)),
        ("mode=exact mode=e", Mode.EXACT),
        ("order=column", "column"),
    ],
)
def test_a_word_becomes_the_value_that_it_means(words, value):
    assert {repr(read(word)) for word in words.split()} == {repr(value)}


@pytest.mark.parametrize(
    ("word", "wanted"),
    [
        ("negate=flase", "true or false"),
        ("negate=", "true or false"),
        ("on=2", "true or false"),
        ("power=two", "a number"),
        ("eps=1,5", "a number"),
        ("count=2.5", "a whole number"),
        ("window=3,a", "values with commas"),
        ("pair=1,2,3", "values with commas"),
        ("mode=quick", "one of FAST, EXACT"),
        ("order=up", "one of row, column"),
    ],
)
def test_a_word_of_another_type_is_refused(word, wanted):
    with pytest.raises(wb.Error, match=f"takes {wanted}"):
        read(word)


@pytest.mark.parametrize("word", ["-2", "-2.", "-1e-3", "-.5E3", "-inf"])
def test_a_negative_number_is_no_option(word):
    assert parse(["tune", "saxpy", word, "8", "--seed", "1", "8"]).arguments == [word, "8", "8"]
