"""Disturbs a writing command at seeded moments, and checks what it leaves and how it carries on.

    python chaos.py FOLDER SEED ROUNDS [NAME ...]

Each run is a fork of this process, which has imported everything. If FOLDER is a small file system
of its own, the trials fill it. Otherwise they limit the size of a file.
"""

import dataclasses
import gc
import hashlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
import types
from pathlib import Path

import av
import numpy as np
from PIL import Image

from allweather.cli import main
from allweather.compute.weights import Weights
from allweather.core.files import read_rows
from allweather.data.episodes import EpisodeFile
from allweather.envs import simulated
from allweather.evaluation import latency
from allweather.training import loop
from allweather.workflows import fit_run, harden

ADAPTER = Path(__file__).resolve().parent.parent / "formats" / "v1" / "adapter.safetensors"
TOY = "--task toy-dot --policy random --size 32"
NET = "--widths 4 4 --batch-size 2 --suites haze --device cpu"
TRAIN = "--env-steps 60 --episode-steps 5 --warmup-steps 10 --replay-rows 20 --log-every 10"
# A command, and what is added to it to make the older output that it replaces, if it has one.
COMMANDS = {
    "collect": (f"collect {TOY} --frames 150 --episode-steps 9 --out a.h5 --overwrite", "--seed 1"),
    "fit": (f"fit --data ../in/a.h5 --out run --steps 8 {NET}", None),
    "fit-moe": (f"fit --data ../in/a.h5 --out run --steps 8 --experts 2 {NET}", None),
    "fit-videos": (f"fit --videos ../in/clips --out run --steps 2 {NET}", None),
    "harden": (f"harden {TOY} --out run --minutes 100 --episodes 2 --no-video {NET}", None),
    "evaluate": (f"evaluate {TOY} --suites haze --episodes 4 --batch 2 --out run", None),
    "train": (f"train drqv2 --task toy-dot --preset debug --out run --device cpu {TRAIN}", None),
    "corrupt": ("corrupt ../in/clips/0.mkv a.mkv --suite rain --overwrite", "--seed 1"),
    "corrupt-folder": ("corrupt ../in/clips wet --suite rain", None),
    "restore": (
        f"restore ../in/clips/0.mkv a.mkv --adapter {ADAPTER} --overwrite",
        "--side-by-side",
    ),
    "score": (f"score ../in/clips --adapter {ADAPTER} --suites haze --out run", None),
    "export": (f"export {ADAPTER} a.onnx --overwrite", "--output masked"),
    "report": ("report ../in/runs --out page", "../in/more"),
    "preview": ("preview --task toy-dot --steps 12 --out a.webp --overwrite", "--seed 1"),
    "sweep": ("sweep ../in/grid.toml --out grid --jobs 0", None),
}
GRID = """
[collect.c]
task = "toy-dot"
policy = "random"
frames = 40
episode_steps = 9

[evaluate.e]
task = "toy-dot"
policy = "random"
suites = ["haze"]
episodes = 2
video = false
"""
# These grow or are rewritten as a run goes on. Any other file is final when it appears.
UNFINISHED = {"episodes.jsonl", "metrics.jsonl", "checkpoint.safetensors", "manifest.json"}
UNFINISHED |= {"report.json", "job.json"}
# These follow the clock, or hash a file that does.
CLOCKS = {"seconds", "validation_seconds", "minutes", "data"}


def steady(value):
    if isinstance(value, dict):
        return {key: steady(part) for key, part in value.items() if key not in CLOCKS}
    return list(map(steady, value)) if isinstance(value, list) else value


def content(path):
    """Reads a file to its end, and returns what an undisturbed run must give too."""
    if path.suffix == ".json":
        return steady(json.loads(path.read_bytes()))
    if path.suffix == ".jsonl":
        return steady(read_rows(path))
    if path.suffix == ".safetensors":
        return Weights.load(path, path.stem).hash
    if path.suffix == ".h5":
        file = EpisodeFile(path)
        data = b"".join(column.tobytes() for episode in file.read() for column in episode.values())
    elif path.suffix == ".mkv":
        with av.open(path) as video:
            data = b"".join(frame.to_image().tobytes() for frame in video.decode(video=0))
    else:
        data = path.read_bytes()
    return hashlib.sha256(data).hexdigest()


def hidden(path):
    return any(part.startswith(".") for part in path.parts)


def snapshot():
    """The visible files under the working folder, but for logs."""
    paths = (p for p in Path().rglob("*") if p.is_file() and not hidden(p) and p.suffix != ".log")
    return {path: content(path) for path in paths}


def litter():
    return [str(path) for path in Path().rglob("*") if hidden(path)]


class Run:
    """A command in a fork, which sends itself a signal at the nth change to its output."""

    def __init__(self, line, nth=None, number=signal.SIGKILL, in_scratch=False, file_size=None):
        reading, writing = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(writing)
            self._printed = os.fdopen(reading)
            return
        changes = []

        def count(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
                path = Path(str(args[0])).absolute()
                is_scratch = ".partial" in path.name and event != "os.remove"
                if path.is_relative_to(Path.cwd()) and (is_scratch or not in_scratch):
                    changes.append(is_scratch)
                    if len(changes) == nth:
                        os.kill(os.getpid(), number)

        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(writing, 2)
            if file_size is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.alarm(300)  # a hang is a failure
            sys.addaudithook(count)
            status = main(line.split())
            gc.collect()  # HDF5 crashed as its objects were freed
            if nth == 0:
                print(len(changes), sum(changes), file=sys.stderr)
        except BaseException:  # noqa: BLE001  (a fork must not return)
            traceback.print_exc()
            status = 1
        os._exit(status)

    def wait(self):
        with self._printed:
            self.printed = self._printed.read()
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        assert "Traceback" not in self.printed, self.printed
        return self.status

    def expect(self, *statuses):
        assert self.wait() in statuses, f"status {self.status}: {self.printed}"
        return self


class Trials:
    """The faults. Each returns whether it hit the command, which may have ended before it."""

    def __init__(self, line, older, rng):
        self.line = line
        self.rng = rng
        shutil.rmtree("../old", ignore_errors=True)
        empty()
        if older:
            words = line.split()
            at = 2 if words[0] == "report" else len(words)
            Run(" ".join([*words[:at], older, *words[at:]])).expect(0)
        shutil.copytree(".", "../old")
        self.old = snapshot()
        started = time.monotonic()
        counts = Run(line, nth=0).expect(0).printed.splitlines()[-1]
        self.seconds = time.monotonic() - started
        self.changes, self.scratch_changes = map(int, counts.split())
        self.whole = snapshot()
        self.sizes = [path.stat().st_size for path in self.whole]

    def kill(self):
        return self._signal_in_time(signal.SIGKILL).expect(0, -9).status != 0

    def kill_in_a_write(self):
        return Run(self.line, self.rng.randint(1, self.changes)).expect(0, -9).status != 0

    def interrupt(self):
        number = self.rng.choice([signal.SIGINT, signal.SIGTERM])
        # Before and after `main`, the signal has its usual effect.
        return self._signal_in_time(number).expect(0, 130, -number).status != 0

    def interrupt_in_a_write(self):
        Run(
            self.line, self.rng.randint(1, self.scratch_changes), signal.SIGTERM, in_scratch=True
        ).expect(130)
        return True

    def full_disk(self):
        if Path("..").resolve().is_mount():
            ballast = Path("../ballast")
            room = self.rng.randrange(sum(self.sizes) + 4096 * (len(self.sizes) - 1))
            ballast.write_bytes(bytes(shutil.disk_usage(".").free - room))
            try:
                run = Run(self.line).expect(0, 2)
            finally:
                ballast.unlink()
        else:
            run = Run(self.line, file_size=self.rng.randrange(self.rng.choice(self.sizes)))
            run.expect(0, 2)
        if run.status:
            errors = [line for line in run.printed.splitlines() if "rror" in line]
            assert len(errors) == 1, run.printed
            assert "Make room" in errors[0], run.printed
        assert not litter(), litter()
        return run.status != 0

    def second_writer(self):
        first = Run(
            self.line, self.rng.randint(1, self.scratch_changes), signal.SIGSTOP, in_scratch=True
        )
        os.waitpid(first.pid, os.WUNTRACED)
        try:
            assert "Another process" in Run(self.line).expect(2).printed
        finally:
            os.kill(first.pid, signal.SIGCONT)
            first.expect(0)
        assert snapshot() == self.whole
        return True

    def race(self):
        first = Run(self.line)
        time.sleep(self.rng.uniform(0, self.seconds / 4))
        both = Run(self.line).expect(0, 2), first.expect(0, 2)
        refused = [run for run in both if run.status]
        assert len(refused) < 2
        assert all("Another process" in run.printed for run in refused), refused[0].printed
        assert snapshot() == self.whole
        return bool(refused)

    def _signal_in_time(self, number):
        run = Run(self.line)
        time.sleep(self.rng.uniform(0.05, 1) * self.seconds)
        os.kill(run.pid, number)
        return run

    def try_fault(self, fault):
        empty()
        shutil.copytree("../old", ".", dirs_exist_ok=True)
        hit = fault(self)
        left = snapshot()
        lost = self.old.keys() - left.keys()
        if fault.__name__.startswith("kill"):  # an old record goes just before its video does
            lost -= {Path("a.mkv.jsonl")}
        assert not lost, f"lost: {lost}"
        for path in left.keys() & self.whole.keys():
            versions = self.whole[path], self.old.get(path)
            assert path.name in UNFINISHED or left[path] in versions, f"partial: {path}"
        Run(self.line).expect(0)
        again = snapshot()
        differing = [p for p in {*again, *self.whole} if again.get(p) != self.whole.get(p)]
        assert not differing, f"the rerun differs in {differing}"
        assert not litter(), litter()
        return hit

    FAULTS = (
        kill,
        kill_in_a_write,
        interrupt,
        interrupt_in_a_write,
        full_disk,
        second_writer,
        race,
    )


def empty():
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def take_out_the_clock():
    """`harden` has its budget in minutes, and reports give speeds, which differ in each run."""
    train = fit_run.train

    def train_in_steps(fitting, folder, minutes, started):
        if minutes:
            fitting.trainer.recipe = dataclasses.replace(fitting.trainer.recipe, steps=2)
        return train(fitting, folder, None, started)

    fit_run.train = train_in_steps
    harden.FRAMES_PER_MINUTE = 1
    loop.CHECKPOINT_SHARE = 1
    simulated.seconds_per_call = lambda *_: 1
    latency.time = types.SimpleNamespace(perf_counter=itertools.count(0, 2**-10).__next__)


def make_inputs():
    Path("../in/clips").mkdir(parents=True)
    Path("../in/grid.toml").write_text(GRID)
    for number in range(3):
        with av.open(f"../in/clips/{number}.mkv", "w") as video:
            stream = video.add_stream("ffv1", rate=25, width=32, height=32, pix_fmt="bgr0")
            for pixels in np.random.default_rng(number).integers(256, size=(12, 32, 32, 3)):
                video.mux(
                    stream.encode(av.VideoFrame.from_image(Image.fromarray(np.uint8(pixels))))
                )
            video.mux(stream.encode())
    Run(f"collect {TOY} --frames 60 --episode-steps 9 --out ../in/a.h5").expect(0)
    for name, suite in (("runs", "haze"), ("more", "rain")):
        Run(f"evaluate {TOY} --suites {suite} --episodes 2 --no-video --out ../in/{name}").expect(0)


def run_trials(folder, seed, rounds, *names):
    """Prints a line of JSON for each trial."""
    Path(folder, "work").mkdir()
    os.chdir(Path(folder, "work"))
    take_out_the_clock()
    make_inputs()
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for name in names or COMMANDS:
        line, older = COMMANDS[name]
        empty()
        assert main(line.split()) == 0  # so that the forks import nothing
        sys.stdout.flush()
        gc.freeze()
        trials = Trials(line, older, random.Random(f"{seed} {name}"))
        for fault in Trials.FAULTS * int(rounds):
            row = {"command": name, "fault": fault.__name__}
            try:
                row["hit"] = trials.try_fault(fault)
            except Exception:  # noqa: BLE001  (the other trials go on)
                row["failure"] = traceback.format_exc(-2)
            print(json.dumps(row), file=report)


if __name__ == "__main__":
    run_trials(*sys.argv[1:])
