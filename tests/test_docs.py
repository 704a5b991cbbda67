"""The examples in the README and the docs run or parse as written, and their links resolve."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template
from urllib.parse import unquote

import pytest

from allweather.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the docs leave for the reader to fill in, where a word would not parse.
PLACEHOLDERS = {"N": ["1"]}


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands_in(script):
    """Yields the words after `allweather` in each command. Variables hold to the script's end."""
    variables = {}
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and "=" in words[0]:
            name, _, variables[name] = words[0].partition("=")
        elif words[:1] == ["allweather"]:
            yield [new for word in words[1:] for new in PLACEHOLDERS.get(word, [word])]
        elif re.search(r"(^| )allweather [a-z]|^\$", " ".join(words)):
            raise ValueError(f"This line may hold a command that is not checked: {line}")


PYTHON_PAGES = [
    pytest.param(page, id=page.name, marks=pytest.mark.sims if page.stem == "manipulation" else ())
    for page in PAGES
    if blocks(page, "python")
]
SHELL_COMMANDS = [
    pytest.param(words, id=f"{page.name}-{number}-{words[0]}")
    for page in PAGES
    for number, words in enumerate(commands_in("".join(blocks(page, "sh|bash|shell"))))
]
LINKS = {
    page: links
    for page in PAGES
    if (links := re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")))
}


def test_examples_are_found():
    assert len(PYTHON_PAGES) >= 10
    assert len(SHELL_COMMANDS) >= 50
    assert len(LINKS) >= 10


@pytest.mark.parametrize("page", PYTHON_PAGES)
@pytest.mark.usefixtures("short_episodes")
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in blocks(page, "python"):
        exec(example, {})
        assert bool(capsys.readouterr().out) == ("print(" in example)


@pytest.mark.parametrize("words", SHELL_COMMANDS)
def test_commands_parse(words):
    assert isinstance(COMMANDS[words[0]].parse(words).keywords, dict)  # a wrong flag exits


@pytest.mark.parametrize("wrong", ["--frame 9", "--frames many", "--render quick"])
def test_a_wrong_flag_does_not_parse(wrong, capsys):
    script = 'go="allweather collect --task a"  # b\nmake c\n$go --policy d \\\n --out e {}  # f'
    right, wrong = (next(commands_in(script.format(flag))) for flag in ("--frames N", wrong))
    options = COMMANDS["collect"].parse(right).keywords
    assert [options[key] for key in ("task", "policy", "out", "frames")] == ["a", "d", "e", 1]
    with pytest.raises(SystemExit) as stop:
        COMMANDS["collect"].parse(wrong)
    assert stop.value.code == 2
    assert wrong[-2] in capsys.readouterr().err


@pytest.mark.parametrize("line", ["$unset --out a", "cd a && allweather doctor"])
def test_a_command_cannot_hide_from_the_parser(line):
    with pytest.raises(ValueError, match="not checked"):
        list(commands_in(line))


@pytest.mark.parametrize("page", LINKS, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in LINKS[page]:
        path = page.parent / unquote(target) if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.slow
def test_the_tutorial_ends_in_a_deployed_adapter(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    (tmp_path / "robot.py").write_text(blocks(page, "python")[0])

    def python(*words):
        return subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)

    for words in commands_in("".join(blocks(page, "sh"))):
        printed = python("-m", "allweather", *words)
    assert printed.startswith("Deploy")
    assert float(python("-c", blocks(page, "py")[0]).split()[0]) >= 50


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "Run that script."
