"""The flags of `check`, and the help of every command."""

from pathlib import Path

import pytest
import typer

from kernelserve_cli.check.plan import duration, share

BASELINE = Path(__file__).parents[2] / "system" / "certify" / "fixtures" / "report-v1.json"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("30s", 30), ("10m", 600), ("1h30m", 5400), ("1.5H", 5400), (" 2 d ", 172_800)],
        *[("45", 45), ("10 min", 600), ("30sec", 30), ("1 hour 30 minutes", 5400), ("2hrs", 7200)],
    ],
)
def test_times(text, seconds):
    assert duration(text) == seconds


@pytest.mark.parametrize("text", ["85%", "85", "0.85", ".85", " 85 % "])
def test_shares(text):
    assert share(text) == 0.85


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--burn-in={text}", "such as 30s") for text in ("0", "-1", "inf", "10ms", "1h30", "")),
        ("--burn-in '1 30m'", "such as 30s"),
        *((f"--slow-below={text}", "up to 100%") for text in ("101", "-5", "nan", "")),
        ("--report a.txt", "must end in .json, .html or .xml"),
        ("--report a.json --report no/a.html", "cannot write no/a.html"),
        ("--baseline none.json", "cannot read the baseline none.json: No such file"),
        ("--device cpu --replica kernelserve-0", "give its --url"),
        ("--device cpu,gpu", "unknown device 'gpu'"),
        ("--device all --report a.json", "also take hip:all"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(flags, cause, cli):
    assert cause in cli.refusal(f"check {flags}")
    assert list(Path().iterdir()) == []


def test_a_baseline_of_another_device_is_refused_and_the_old_report_stays(cli):
    Path("old.json").write_text(BASELINE.read_text().replace('"x86_64-avx512"', '"abacus"'))
    Path("last.json").write_text("kept")
    assert "is of another device" in cli.refusal("check --baseline old.json --report last.json")
    assert Path("last.json").read_text() == "kept"


@pytest.mark.parametrize("output", ["--report old.json", "--report link.json", "--junit old.json"])
def test_no_report_replaces_the_baseline(cli, output):
    Path("old.json").write_text(BASELINE.read_text())
    Path("link.json").symlink_to("old.json")
    assert "would replace the baseline" in cli.refusal(f"check --baseline old.json {output}")
    assert Path("old.json").read_text() == BASELINE.read_text()


def test_other_commands_take_one_device(cli):
    assert "such as --device cpu" in cli.refusal("explain softmax --shape 2,2 --device cpu,sim:64")


def test_no_help_shows_a_switch_with_a_type(cli):
    def lines(words, command):
        yield words
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from lines(f"{words} {name}", subcommand)

    helps = [cli(f"{words} --help") for words in lines("", typer.main.get_command(cli.app))]
    assert len(helps) > 25
    assert [text for text in helps if "<bool>" in text or "--help" not in text] == []
