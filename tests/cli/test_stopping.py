"""How a command ends. Each script stands in for `doctor`, so that it loads nothing heavy."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals and /dev/full")

SCRIPT = """
import ctypes, multiprocessing, os, signal, sys, time, weakref
from allweather.cli import main
from allweather.cli.commands import COMMANDS, Command
from allweather.core import files, interrupts

def stop(*_):
    signal.raise_signal(signal.{signal})

class Finalised:
    __del__ = stop

def work():
    {body}

Command.parse = lambda *_: work
COMMANDS["doctor"] = Command("")
sys.exit(main(["doctor"]))
"""


@pytest.fixture
def command(python):
    def run(*lines, signal="SIGTERM", **variables):
        return python(SCRIPT.format(body="\n    ".join(lines), signal=signal), **variables)

    return run


@pytest.mark.parametrize("signal", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize(
    "swallowing",
    [
        ["Finalised()"],
        ["reference = weakref.ref(set(), stop)"],
        ["ctypes.CFUNCTYPE(None)(stop)()"],
        ["try: stop()", "except: pass"],
    ],
)
def test_a_swallowed_signal_is_raised_again(command, swallowing, signal):
    result = command(*swallowing, "time.sleep(200)", signal=signal)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


def test_nothing_is_stored_after_a_swallowed_signal(command, tmp_path):
    for write in ("write_json", "append_row"):
        result = command("Finalised()", f"files.{write}(files.Path('result'), {{}})")
        assert result.returncode == 130
        assert [path.name for path in tmp_path.iterdir()] == ["script.py"]
    assert command("Finalised()").returncode == 130


def test_tidying_up_is_not_interrupted_in_turn(command):
    result = command("try: stop()", "finally: stop(); time.sleep(0.3); print('tidy')")
    assert (result.returncode, result.stdout) == (130, "tidy\n")


def test_a_call_that_hangs_in_c_is_ended_by_force(command):
    result = command(
        "interrupts.SECONDS_TO_STOP = 0.2",
        "signal.signal(signal.SIGALRM, signal.SIG_DFL); signal.alarm(60)",
        "libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)",
        "os.system(f'(sleep 0.3; kill {os.getpid()}) &')",
        "libc.pthread_mutex_lock(mutex); libc.pthread_mutex_lock(mutex)",
    )
    assert result.returncode == 130


def test_a_signal_to_a_fork_does_not_stop_the_command(command):
    result = command(
        "fork = multiprocessing.get_context('fork').Process(target=time.sleep, args=[200])",
        "fork.start(); fork.terminate(); fork.join(); time.sleep(0.3); print(fork.exitcode)",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "-15\n", "")


@pytest.mark.parametrize("call", ["sys.exit()", "sys.exit(1)", "os._exit(0)"])
def test_an_exit_in_users_code_is_an_error(command, call):
    result = command(call)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "the command did not finish" in line


@pytest.mark.parametrize("streams", ["1", "2", "1, 2"])
def test_output_to_a_full_disk_gives_status_2(command, streams):
    result = command(
        f"for number in [{streams}]: os.dup2(os.open('/dev/full', os.O_WRONLY), number)",
        "print('a table'); print('a notice', file=sys.stderr)",
    )
    assert result.returncode == 2
    assert "Exception" not in result.stderr


def test_in_the_c_locale_a_files_name_is_printed_as_it_is(command):
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert command("print(os.fsdecode(b'caf\\xc3\\xa9'))", **variables).stdout == "café\n"


@pytest.mark.parametrize(("encoding", "times"), [("ascii", "x"), ("cp1252", "\\xd7")])
def test_a_narrow_encoding_keeps_signs(command, tmp_path, encoding, times):
    result = command(
        "sys.stdout.flush(); os.dup2(os.open('out', os.O_WRONLY | os.O_CREAT), 1)",
        "print('\\u22125 3\\xd7 \\u96e8 \\udcff')",
        PYTHONIOENCODING=encoding,
    )
    assert result.returncode == 0
    printed = (tmp_path / "out").read_bytes().decode("ascii", "backslashreplace")
    assert printed == f"-5 3{times} \\u96e8 \\udcff\n"
