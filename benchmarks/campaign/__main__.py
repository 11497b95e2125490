"""python -m benchmarks.campaign [MODEL ...]: count false passes, false failures and wrong blame.

Plain onnxruntime, on realistic inputs, decides which faults do harm. `verify` generates its own,
unless a conversion with no fault in it does not pass on those. It is then given three of the realistic ones.
Only the verdict counts: a harmful fault that passes with a warning is a miss.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx

from benchmarks import realistic
from benchmarks.campaign.conversions import PRESETS
from benchmarks.campaign.faults import FAULTS
from partitioner import SeamError, partition
from tests.support.judge import part_files, run_session, session, sqnr
from tests.support.real_models import real_model
from verifier import verify

MODELS = ["minilm", "t5_encoder", "resnet50", "ocr_det", "ocr_rec"]
HARMFUL_BELOW_DB, WORSE_BY_DB = 30, 3
GROSS_BELOW_DB = 10
PASSING = ("exact", "pass")


def stepped(file, samples):
    loaded = session(file)
    return [sample | run_session(loaded, sample) for sample in samples]


def worst_sqnr(files, samples, expected, output):
    try:
        for file in files:
            samples = stepped(file, samples)
    except Exception:
        return -np.inf
    pairs = ((got[output], ref[output]) for got, ref in zip(samples, expected, strict=True))
    return float(min(sqnr(got, ref) if np.isfinite(got).all() else -np.inf for got, ref in pairs))


def names_of(nodes):
    return {name.removesuffix("_quant") for node in nodes for name in (node.name, *node.output) if name}


class Bench:
    """One model in three parts, in one form."""

    def __init__(self, model, convert, folder):
        self.label = {"model": model, "form": convert.__name__}
        self.source, self.folder, self.samples = real_model(model), folder, getattr(realistic, model)()
        self.options = {"config": PRESETS[convert], "inputs": None}
        shutil.rmtree(folder, ignore_errors=True)
        self.output = partition(self.source, folder, parts=3, balance="compute").outputs[0].name
        self.files, self.expected = part_files(folder), self.samples
        for file in self.files:
            inputs = [value.name for value in onnx.load(file).graph.input]
            feeds = [{name: sample[name] for name in inputs} for sample in self.expected]
            self.expected = stepped(file, self.expected)
            convert(file, feeds)
        (folder / "manifest.json").unlink()  # its hashes would give every change away
        self.before = [self.samples]
        for file in self.files[:-1]:
            self.before.append(stepped(file, self.before[-1]))
        self.clean = self.judged(None, 2)
        self.options["inputs"] = self.samples[:3]
        on_real = self.judged(None, 2)
        self.clean |= {"on_real": on_real["verdict"], "on_real_why": on_real["blame"] or on_real["advice"]}
        if self.clean["verdict"] in PASSING:  # or else they are given, as `verify` then advises
            self.options["inputs"] = None
        self.stands = self.clean["verdict"] in PASSING or on_real["verdict"] in PASSING

    def judged(self, fault, position, guilty=()):
        least = worst_sqnr(self.files[position:], self.before[position], self.expected, self.output)
        record = self.label | {"fault": fault, "sqnr": least, "guilty": sorted(guilty)}
        try:
            result = verify(self.source, self.folder, **self.options)
        except SeamError as error:
            return record | {"verdict": "error", "advice": [error.cause], "blame": None}
        blame = result.blame and [result.blame.node, result.blame.tensor, result.blame.reason]
        return record | {"verdict": result.verdict, "advice": result.advice, "blame": blame}

    def planted(self, fault, seed):
        """Return None if no part has a place for the fault."""
        rng = random.Random(f"{seed} {self.label} {fault}")
        for position in rng.sample(range(len(self.files)), len(self.files)):
            file = self.files[position]
            original, part = file.read_bytes(), onnx.load(file)
            try:
                guilty = names_of(FAULTS[fault](part.graph, rng, self.samples))
            except IndexError:
                continue
            onnx.save(part, file)
            record = self.judged(fault, position, guilty)
            file.write_bytes(original)
            is_harmful = record["sqnr"] < min(HARMFUL_BELOW_DB, self.clean["sqnr"] - WORSE_BY_DB)
            return record | {"harmful": is_harmful, "given": bool(self.options["inputs"])}
        return None


def tally(records, key):
    counts = Counter("pass" if record[key] in PASSING else record[key] for record in records)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def report(records):
    print("| Form | Correct, generated inputs | Correct, real inputs | Faults | Harmful | Their verdicts |")
    print("|---|---|---|--:|--:|---|")
    for form in dict.fromkeys(record["form"] for record in records):
        correct = [r for r in records if r["form"] == form and not r["fault"]]
        faults = [r for r in records if r["form"] == form and r["fault"]]
        harmful = [r for r in faults if r["harmful"]]
        cells = [tally(correct, "verdict"), tally(correct, "on_real"), len(faults), len(harmful)]
        print(f"| {form} |", *(f"{cell} |" for cell in (*cells, tally(harmful, "verdict"))))
    failed = [r for r in records if r["fault"] and r["verdict"] == "fail"]
    lowered = [r for r in records if r["fault"] and r["form"] in ("float16", "int8")]
    gross = [r for r in lowered if r["harmful"] and r["sqnr"] < GROSS_BELOW_DB]
    for words, trials in (
        ("faults that failed", failed),
        ("gross faults among float16 or int8 layers", gross),
    ):
        right = sum(bool(set(r["blame"][:2]) & set(r["guilty"])) for r in trials if r["blame"])
        print(f"Of {len(trials)} {words}, {right} were blamed on their node.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--forms", nargs="+", default=[convert.__name__ for convert in PRESETS])
    parser.add_argument("--faults", nargs="*", default=list(FAULTS))
    parser.add_argument("--seed", default="0")
    parser.add_argument(
        "--log", type=Path, default=Path("build/campaign.jsonl"), help="a line for each trial"
    )
    options, records = parser.parse_args(), []
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, options.log.open("w", buffering=1) as log:
        for model in options.models:
            for convert in (each for each in PRESETS if each.__name__ in options.forms):
                bench = Bench(model, convert, Path(scratch, "parts"))
                trials = (bench.planted(fault, options.seed) for fault in options.faults if bench.stands)
                for record in filter(None, itertools.chain([bench.clean | {"stands": bench.stands}], trials)):
                    records.append(record)
                    print(json.dumps(record), file=log)
    report(records)


if __name__ == "__main__":
    main()
