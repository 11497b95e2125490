"""python -m benchmarks.campaign [MODEL ...]: count false passes, false failures and wrong blame.

Plain onnxruntime, on realistic inputs, decides which faults do harm. `verify` generates its own,
unless a conversion with no fault in it does not pass on those. It is then given the realistic ones.
Only the verdict counts: a harmful fault that passes with a warning is a miss.

`tuned` and `held-out` each stand for a group of models, or after --faults for a group of faults.
To share the work, give each process its own models and --log, and then pass the logs to --report.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx

from benchmarks import realistic
from benchmarks.campaign.conversions import FORMS, UNCONVERTIBLE, delicate
from benchmarks.campaign.groups import GROUPS, HELD_OUT, PLANTERS, TUNED, members
from benchmarks.campaign.harm import Judge, default_session, is_harmful, stepped
from benchmarks.campaign.report import PASSING, UNJUDGED, report
from partitioner import SeamError, partition
from tests.support.judge import part_files, session
from tests.support.real_models import real_model
from verifier import verify


def names_of(nodes):
    return {name.removesuffix("_quant") for node in nodes for name in (node.name, *node.output) if name}


def loads(file):
    try:
        session(file)
    except Exception:
        return False
    return True


class Bench:
    """One model in three parts, in one form."""

    def __init__(self, model, form, folder, verifies):
        self.label, self.verifies, self.inputs = {"model": model, "form": form}, verifies, None
        self.source, self.folder, self.samples = real_model(model), folder, getattr(realistic, model)()
        shutil.rmtree(folder, ignore_errors=True)
        outputs = [
            output.name for output in partition(self.source, folder, parts=3, balance="compute").outputs
        ]
        self.files, expected, kept = part_files(folder), self.samples, delicate(model, form)
        for file in self.files:
            inputs = [value.name for value in onnx.load(file).graph.input]
            feeds = [{name: sample[name] for name in inputs} for sample in expected]
            expected = stepped(file, expected)
            FORMS[form](file, feeds, kept)
        (folder / "manifest.json").unlink()  # its hashes would give every change away
        self.judge, self.before = Judge(model, outputs, expected), [self.samples]
        for file in self.files[:-1]:
            self.before.append(stepped(file, self.before[-1]))
        self.clean = self.judged(None, 2)
        on_real = self.verdict(self.samples)
        self.stands = self.clean["verdict"] in (*PASSING, UNJUDGED) or on_real["verdict"] in PASSING
        self.clean |= {
            "default_sqnr": min(self.judge.worst(self.files, self.samples, default_session).values()),
            "on_real": on_real["verdict"],
            "on_real_why": on_real["blame"] or on_real["advice"],
            "stands": self.stands,
        }
        if self.clean["verdict"] not in PASSING:  # they are given, as `verify` then advises
            self.inputs = self.samples if verifies else None

    def verdict(self, inputs):
        if not self.verifies:
            return {"verdict": UNJUDGED, "advice": [], "blame": None}
        try:
            result = verify(self.source, self.folder, inputs=inputs)
        except SeamError as error:
            return {"verdict": "error", "advice": [error.cause], "blame": None}
        blame = result.blame and [result.blame.node, result.blame.tensor, result.blame.reason]
        return {"verdict": result.verdict, "advice": result.advice, "blame": blame}

    def judged(self, fault, position, guilty=()):
        levels = self.judge.worst(self.files[position:], self.before[position])
        record = {"fault": fault, "sqnr": min(levels.values()), "levels": levels, "guilty": sorted(guilty)}
        return self.label | record | self.verdict(self.inputs)

    def planted(self, fault, seed):
        """Return None if no part has a place for the fault. One that stops a part loading is too easy."""
        rng = random.Random(f"{seed} {self.label} {fault}")
        for position in rng.sample(range(len(self.files)), len(self.files)):
            file = self.files[position]
            original, part = file.read_bytes(), onnx.load(file)
            try:
                guilty = names_of(PLANTERS[fault](part.graph, rng, self.samples))
            except IndexError:
                continue
            onnx.save(part, file)
            record = loads(file) and self.judged(fault, position, guilty)
            file.write_bytes(original)
            if record:
                harmful = is_harmful(record["levels"], self.clean["levels"])
                return record | {"harmful": harmful, "given": bool(self.inputs)}
            print(f"Left out, as {file.name} no longer loads: {fault}, {self.label}", file=sys.stderr)
        return None


def run(options):
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, options.log.open("w", buffering=1) as log:
        for model, form in itertools.product(options.models, options.forms):
            if (model, form) in UNCONVERTIBLE:
                continue
            bench = Bench(model, form, Path(scratch, "parts"), not options.no_verify)
            trials = (bench.planted(fault, options.seed) for fault in options.faults if bench.stands)
            for record in filter(None, itertools.chain([bench.clean], trials)):
                print(json.dumps(record), file=log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[TUNED, HELD_OUT])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    faults = [*GROUPS["fault"], *PLANTERS]
    parser.add_argument("--faults", nargs="*", choices=faults, default=[TUNED, HELD_OUT], metavar="FAULT")
    parser.add_argument("--seed", default="0")
    parser.add_argument(
        "--log", type=Path, default=Path("build/campaign.jsonl"), help="a line for each trial"
    )
    parser.add_argument("--no-verify", action="store_true", help="only plant the faults and judge their harm")
    parser.add_argument("--report", nargs="+", type=Path, metavar="LOG", help="only report on these logs")
    options = parser.parse_args()
    options.models, options.faults = members("model", options.models), members("fault", options.faults)
    if not options.report:
        run(options)
    logs = options.report or [options.log]
    report([json.loads(line) for log in logs for line in log.read_text().splitlines()])


if __name__ == "__main__":
    main()
