"""What the texts and headings of a label file mean: marks, speakers' names, and spellings of its columns."""

import re

import pytest

import egocache
from egocache import EgocacheError, Inputs
from egocache.datasets import read_dataset
from tests.support.label_files import elan, textgrid
from tests.support.media_files import write_text

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
MARKS = [
    *("[noise]", "[SILENCE]", "<%>", "<$>", "{NS}", "(laughs)", "((coughing))", "(0.5)", "(.)", "&=laughs", "*sigh*"),
    *("[door slams]", "<no-speech>", "[laughter] [noise].", "[vocalized-noise]", "sil", "<p:>", "[Geräusch]"),
    *("pau", "!SIL", "♪", "[no audio]", "[no talking]", "(phone rings)", "[speaker laughs]", "【噪音】"),
]
SPEECH = [
    *("[laughs] no", "<UNIN/>", "<INAUDIBLE_SPEECH/>.", "<UNSURE>OK</UNSURE>", "[inaudible]", "<unk>", "(tuesday)"),
    *("[yeah]", "(( ))", "[?]", "xxx", "0.", "what a noise", "[noise] [crosstalk]", "*never*", "はい"),
    *("[talking]", "rings", "[no]"),
]


def spoken(path, tiers="", unit="", wearer=""):
    """The seconds at which each speaker starts and stops."""
    write_text("m.csv", "labels,length,tiers,label_unit,wearer", f"{path},10,{tiers},{unit},{wearer}")
    annotations = read_dataset(Inputs(manifest="m.csv"), labels_only=True).recordings[0].annotations
    spans = {}
    for said in annotations.speech:
        name = annotations.names[said.person] if said.person >= 0 else None
        spans.setdefault(name, []).append((said.start_us / 1e6, said.end_us / 1e6))
    return spans


def in_turn(*texts):
    return [(second, second + 1, text) for second, text in enumerate(texts)]


def tier_file(form, tiers):
    if form == "TextGrid":
        return textgrid("a.TextGrid", tiers)
    in_milliseconds = {
        f'TIER_ID="{name}"': [(1000 * start, 1000 * end, text) for start, end, text in intervals]
        for name, intervals in tiers.items()
    }
    return elan("a.eaf", in_milliseconds)


def refusal(message):
    return pytest.raises(EgocacheError, match=re.escape(message))


@pytest.mark.parametrize("form", ["TextGrid", "ELAN", "table"])
def test_marks_are_not_speech_unless_they_stand_for_words(form, caplog):
    for text in MARKS + SPEECH:
        if form == "table":
            path = write_text("a.csv", "speaker,start,end,Text", "Ann,0,1,hello", f"Ann,2,3,{text}")
        else:
            path = tier_file(form, {"Ann": [(0, 1, "hello"), (2, 3, text)]})
        assert spoken(path) == {"Ann": [(0, 1)] if text in MARKS else [(0, 1), (2, 3)]}, text
    assert "these marks don't count as speech: '[door slams]' (1)" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "rttm"])
def test_a_mark_is_no_speaker(suffix):
    turns = in_turn("[Ann]", "[noise]", "silence", "<%>", "Sil", "Laughlin")
    if suffix == "csv":
        lines = ["start,end,speaker", *(f"{start},{end},{name}" for start, end, name in turns)]
    else:
        lines = [f"SPEAKER a 1 {start} 1 <NA> <NA> {name} <NA> <NA>" for start, _, name in turns]
    assert spoken(write_text(f"a.{suffix}", *lines)) == {"[Ann]": [(0, 1)], "Sil": [(4, 5)], "Laughlin": [(5, 6)]}


def test_a_wearer_who_only_laughs_is_silent():
    write_text("a.csv", "speaker,start,end,text", "Ann,0,1,[laughs]", "Bo,1,9,hello")
    write_text("m.csv", "labels,length,wearer", "a.csv,10,Ann")
    annotations = read_dataset(Inputs(manifest="m.csv"), labels_only=True).recordings[0].annotations
    assert [said.person == annotations.wearer for said in annotations.speech] == [False]


@pytest.mark.parametrize("form", ["TextGrid", "ELAN"])
@pytest.mark.parametrize(
    ("tier", "one", "other"),
    [
        ("speaker", "Ann", "Bo"),
        ("Speakers", "ann", "bo"),
        ("turns", "A", "B"),
        ("who", "Ann Lee", "Dr. Kim"),
        ("default", "SPEAKER_00", "SPEAKER_01"),
        ("tier 1", "doctor", "patient"),
    ],
)
def test_a_tier_of_names(form, tier, one, other):
    path = tier_file(form, {tier: in_turn(one, "[noise]", other, f"{one}+{other}", "?", f"{other}: so, no")})
    assert spoken(path) == {one: [(0, 1), (3, 4)], other: [(2, 3), (3, 4), (5, 6)], None: [(4, 5)]}


def test_a_tier_of_names_among_others():
    names = in_turn("Ann", "Bo")
    expected = {"Ann": [(0, 1)], "Bo": [(1, 2)]}
    assert spoken(textgrid("a.TextGrid", {"transcript": in_turn("hi there", "hello"), "speaker": names})) == expected
    own_tiers = {"Ann": [(0, 0.5, "hi")], "Bo": [(1.5, 2, "hi")], "turn": names}
    assert spoken(textgrid("a.TextGrid", own_tiers)) == {"Ann": [(0, 0.5)], "Bo": [(1.5, 2)]}
    path = textgrid("a.TextGrid", {"speaker": names, "Cy": [(3, 4, "hi")]})
    with refusal("tier 'speaker' seems to say who speaks, but 'Cy' marks other times"):
        spoken(path)
    assert spoken(path, "speaker|Cy") == expected | {"Cy": [(3, 4)]}
    assert spoken(path, "Bo|Cy") == {"Bo": [(1, 2)], "Cy": [(3, 4)]}


def test_elan_s_names_may_hang_on_the_transcript():
    path = tier_file("ELAN", {"utterance": in_turn("hi there", "hello")})
    references = "".join(
        f'<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="r{parent}" ANNOTATION_REF="{parent}">'
        f"<ANNOTATION_VALUE>{name}</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>"
        for parent, name in {"a0": "Ann", "a2": "Bo"}.items()
    )
    child = f'</TIER><TIER LINGUISTIC_TYPE_REF="t" TIER_ID="speaker" PARENT_REF="utterance">{references}</TIER>'
    path.write_text(path.read_text().replace("</TIER>", child))
    assert spoken(path) == {"Ann": [(0, 1)], "Bo": [(1, 2)]}


@pytest.mark.parametrize("tier", ["speaker", "turns", "Ann"])
@pytest.mark.parametrize(
    "texts",
    [
        ("Yes", "No", "Yes", "Okay"),
        ("mm-hmm", "yeah", "yeah"),
        ("question", "answer", "question"),
        ("x", "x"),
        ("Greeting", "Request", "Greeting"),
    ],
)
def test_short_words_and_codes_are_not_names(tier, texts):
    assert list(spoken(textgrid("a.TextGrid", {tier: in_turn(*texts)}))) == [tier]


def test_many_different_texts_are_words():
    texts = ["heute", "morgen", "gehen", "wir", "alle", "zusammen", "einkaufen"]
    assert list(spoken(textgrid("a.TextGrid", {"speaker": in_turn(*texts)}))) == ["speaker"]


@pytest.mark.parametrize("tiers", ["", "speaker|speaker 2"])
def test_overlapping_turns_may_have_a_second_tier(tiers):
    names = {"speaker": in_turn("Ann", "Bo"), "speaker 2": [(0, 0.5, "Bo")], "addressee": in_turn("Bo", "Ann")}
    assert spoken(textgrid("a.TextGrid", names), tiers) == {"Ann": [(0, 1)], "Bo": [(0, 0.5), (1, 2)]}


@pytest.mark.parametrize(("wearer", "speakers"), [("Bo", ["Ann", "Bo"]), ("Mary", ["Mary"])])
def test_the_wearer_s_name_settles_a_doubt(wearer, speakers):
    path = textgrid("a.TextGrid", {"Mary": in_turn("Ann", "Bo", "Ann")})
    assert sorted(spoken(path, wearer=wearer)) == speakers


def test_people_s_tiers_may_hold_codes():
    tiers = {"Ann": in_turn("Q", "A", "Q"), "Bo": [(4, 5, "C"), (5, 6, "N")]}
    assert list(spoken(textgrid("a.TextGrid", tiers))) == ["Ann", "Bo"]


def test_texts_that_may_be_names_or_codes_are_asked_about():
    path = textgrid("a.TextGrid", {"Mary": in_turn("Ann", "Bo", "Ann")})
    with refusal("the texts of tier 'Mary' (Ann, Bo) may be speakers' names"):
        spoken(path)
    assert spoken(path, "Ann|Bo") == {"Ann": [(0, 1), (2, 3)], "Bo": [(1, 2)]}
    assert list(spoken(path, "Mary")) == ["Mary"]


@pytest.mark.parametrize(
    "lines",
    [
        ["turn_id,speaker,start,stop,utterance", "0,Ann,1.5,4,hello"],
        ["Speaker ID;Begin Time (s);End Time (s)", "Ann;1,5;4"],
        ["participant,onset,offset", "Ann,1.5,4"],
        ["participant_id,t0,t1", "Ann,1.5,4"],
        ["spk_id,start_at,end_at", "Ann,1.5,4"],
        ["speaker,start_ms,end_ms", "Ann,1500,4000"],
        ["speaker,startTime [ms],duration [s]", "Ann,1500,2.5"],
        ["speaker,duration,tmin,tmax", "Ann,9,1.5,4"],
        ["speaker,from,to,start,stop", "Ann,Ann,Bo,1.5,4"],
        ["speaker,start_ms,start,end_ms,end", "Ann,1500,1.5,4000,4"],
    ],
)
def test_spellings_of_a_table_s_columns(lines):
    assert spoken(write_text("a.csv", *lines)) == {"Ann": [(1.5, 4)]}


@pytest.mark.parametrize("header", ["speaker,start_ms,end_ms", "speaker,begin,stop"])
def test_milliseconds_are_converted_once(header):
    assert spoken(write_text("a.csv", header, "Ann,1500,4000"), unit="ms") == {"Ann": [(1.5, 4)]}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["speaker;start;until", "Ann;1;2"], "Line 1 lacks end; it has 'speaker', 'start', 'until'"),
        (["Turns", "voice,start,end", "Ann,1,2"], "Line 2 lacks speaker;"),
        (["speaker,offset,duration", "Ann,1,2"], "lacks start;"),
        (["speaker,start_ms,end", "Ann,1,2"], "only one of the columns `start_ms` and `end` names its unit"),
        (["speaker;start_ms;end_ms", "Ann;500;1,250"], "end_ms is 1,250, whose mark may group thousands"),
        (["turn,speaker,start,stop", "1,Ann,1,2", "Total,,1,2"], "'Total' is taken for a row of totals"),
        (["speaker,start,duration", "Ann,1,-2"], "the duration is negative"),
    ],
)
def test_a_refusal_names_the_column(lines, message):
    with refusal(message):
        spoken(write_text("a.csv", *lines))


def test_extracting_again_mends_a_cache_that_counted_marks():
    write_text("m.csv", "labels,length", "a.csv,10")
    counts = []
    for heading in ("unread", "text"):
        write_text("a.csv", f"speaker,start,end,{heading}", "Ann,0,2,hello", "Ann,5,6,[noise]")
        egocache.extract(Inputs(manifest="m.csv"), egocache.Settings(labels_only=True), "cache")
        counts.append(len(egocache.open_cache("cache").recordings["a"].speech()))
    assert counts == [2, 1]
