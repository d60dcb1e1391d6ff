"""Every shipped recipe, whole: all its arms and backbones, the audit and the figures. Only sizes shrink."""

import base64
import csv
import html
import json
import re
from pathlib import Path

import pytest

import heads
from egocache import EgocacheError, Inputs
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.sample import write_sample
from heads.reporting.grouping import in_groups
from heads.studies import published
from heads.studies.recipe import read_recipe
from heads.studies.recipes import shipped
from tests.support.minicpm import SMALL as SMALL_MINICPM

WITHOUT_QWEN = ("egospeak", "timing", "shipped-timing")
GROUPS = {"matched": [6, 6, 6, 6], "main": [5, 5], "egospeak": [3, 3, 3], "track-quality": [6, 4, 4, 4]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each file of its sample has an exchange and an onset, so that every figure is drawn."""
    folder = tmp_path_factory.mktemp("recipes")
    write_sample(folder / "sample", 0.5, 144)
    for path in (folder / "sample").glob("*/*/Session_5/0[24]-*"):
        path.unlink()  # one file for each split is enough
    for number, path in enumerate(sorted((folder / "sample").glob("*/Speech_Transcriptions/*/*.json"))):
        # Splits with the very same speech times would be refused as a leak.
        turns = [(3, 9 - number, 32), (4, 33, 56), (2, 79, 101), (3, 102, 118)]
        speech = [{"Participant_ID": person, "Start_Frame": start, "End_Frame": end} for person, start, end in turns]
        path.write_text(json.dumps(speech))
    RandomCheckpoint(SMALL_MINICPM).save(folder / "minicpmo")
    (folder / "minicpmo/preprocessor_config.json").write_text('{"scale_resolution": 56}')
    return folder


def legends(page, name):
    """The text in each of the page's figures of that name."""
    pictures = re.findall(rf'<img id="{name}(?:-\d+)?" [^>]*base64,([^"]+)"', page)
    return [set(map(html.unescape, re.findall(r">([^<]+)</text>", base64.b64decode(x).decode()))) for x in pictures]


@pytest.mark.slow
@pytest.mark.usefixtures("narrow", "standard_fonts")
@pytest.mark.parametrize("name", shipped())
def test_every_shipped_recipe_runs_to_its_report(folder, weights, small_encoders, monkeypatch, request, name):
    recipe = read_recipe(name, overrides := {"epochs": 1, "seeds": [0, 1]})
    monkeypatch.setattr("heads.studies.report.RESAMPLES", 100)
    monkeypatch.setattr("egocache.backbones.minicpm.sizes.FRAME_SIDE", 56)
    named = {value for arm in recipe.arms for key, value in arm.features.items() if key.endswith(("backbone", "coder"))}
    small = {"qwen3b": weights, "qwen7b": weights, "minicpmo": folder / "minicpmo", **small_encoders}
    face_model = None
    if any(arm.features.get("boxes") == "detect" for arm in recipe.arms):
        pytest.importorskip("onnxruntime")
        face_model = request.getfixturevalue("data") / "models" / "face_detection_yunet_2023mar.onnx"
    done = heads.run_study(
        name,
        Inputs(dataset="easycom", root=folder / "sample", face_model=face_model),
        caches=folder / "caches",
        overrides=overrides | ({} if "minicpmo" in named else {"frame_tokens": 8}),  # which MiniCPM-o doesn't take
        weights={model: small[model] for model in named | (set() if name in WITHOUT_QWEN else {"qwen3b"})},
        execution=heads.Execution(device="cpu", progress=False),
    )
    page, files = done.report.read_text(), done.report.with_name("report-files")
    assert list(done.runs) == [arm.name for arm in recipe.arms]
    assert len({tuple(each.metrics["pairs"]) for each in done.runs.values()}) == 1
    findings = [path.read_text().splitlines()[1:] for path in sorted(files.glob("findings*.csv"))]
    assert list(map(len, findings)) == [len(table.pairs) for table, _ in recipe.tables]
    assert page.count('class="caveat"') == page.count("They are not accuracy") == 1
    shown = re.findall(r'<div class="wide" id="([\w-]+)"', page)
    in_order = [f"{kind}-{number}" for number in range(1, 7) for kind in ("table", "findings", "differences")]
    expected = in_order if recipe.included else ["main", "findings", "differences"]
    assert shown[: len(expected)] == expected
    assert "Not the recipe as written" in page
    assert 'id="published"' not in page
    assert ("No published figure is shown" in page) == any(published.read_scores(table) for table, _ in recipe.tables)
    for number, (_, rows) in enumerate(recipe.included, 1):
        table = list(csv.reader((files / f"table-{number}.csv").read_text("utf-8-sig").splitlines()))[1:]
        shown = {row[0].removesuffix(" (not deployable)"): row[1] for row in table if not row[0].startswith("control")}
        assert shown == {row: str(done.runs[arm].parameters) for row, arm in rows.items()}

    groups = in_groups(done.runs)
    assert list(map(len, groups)) == GROUPS.get(name, list(map(len, groups)))
    for figure in ("ap-by-horizon", "entries-by-recall"):
        for group, texts in zip(groups, legends(page, figure), strict=True):
            assert {text.removesuffix(" (not deployable)") for text in texts} & done.runs.keys() == {
                *group,
                recipe.arms[0].name,
            }
    assert {path.read_bytes()[:5] for path in files.glob("*.pdf")} == {b"%PDF-"}


def test_an_arm_that_two_recipes_share_is_there_once_and_keeps_its_comparisons():
    paper = read_recipe("paper", {})
    assert (len(paper.arms), sum(len(rows) for _, rows in paper.tables)) == (51, 54)
    for table, rows in paper.tables:
        assert {(rows[a], rows[b]) for a, b in table.pairs} <= set(paper.pairs)
    Path("mine.toml").write_text('[arms.G]\nfusion = "audio"\nepochs = 1\n[arms.H]\nfusion = "global"\ncontext = 8')
    Path("both.toml").write_text('include = ["main", "mine.toml"]')
    assert read_recipe("both.toml", {}).tables[1].rows == {"G": "G (mine)", "H": "G"}
    for text, message in (('["both.toml"]', "no key 'include'"), ("[]", "has no arm"), ('"main"', "give names")):
        Path("both.toml").write_text(f"include = {text}")
        with pytest.raises(EgocacheError, match=message):
            read_recipe("both.toml", {})


@pytest.mark.parametrize("name", ["main", "egospeak"])
def test_egospeak_s_reruns_take_their_loss_at_each_window_s_end_at_their_rate(name):
    reruns = [arm.settings for arm in read_recipe(name, {}).arms if arm.settings.row.recurs_over_history]
    found = {(rerun.recurrent, rerun.history, rerun.batch_size, rerun.lr, rerun.schedule) for rerun in reruns}
    assert found == {(False, 25.6, 64, 1e-4, "constant")}
