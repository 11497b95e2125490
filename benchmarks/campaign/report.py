"""The campaign's tables, from the records in its logs."""

from collections import Counter

from benchmarks.campaign.groups import HELD_OUT, group_of
from benchmarks.campaign.harm import SHIPPABLE_DB

GROSS_BELOW_DB = 10
PASSING, UNJUDGED = ("exact", "pass"), "not verified"


def tally(records, key):
    counts = Counter("pass" if record[key] in PASSING else record[key] for record in records)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def grouped(records, *fields):
    """Return the first cells of each row, and its records: the tuned before the held-out, then by form."""
    groups = {}
    for record in sorted(records, key=lambda record: [group_of(record, f) == HELD_OUT for f in fields]):
        groups.setdefault((*(group_of(record, field) for field in fields), record["form"]), []).append(record)
    return groups.items()


def table(headings, rows):
    for cells in (headings, ["---"] * len(headings), *rows):
        print("|", *(f"{cell} |" for cell in cells))
    print()


def least_sqnr(correct):
    return min(min(record["sqnr"], record["default_sqnr"]) for record in correct)


def report(records):
    correct, faults = [r for r in records if not r["fault"]], [r for r in records if r["fault"]]
    rows = [
        (*label, f"{least_sqnr(group):.1f}", tally(group, "verdict"), tally(group, "on_real"))
        for label, group in grouped(correct, "model")
    ]
    table(["Models", "Form", "Worst dB", "Correct, generated inputs", "Correct, real inputs"], rows)
    rows = []
    for label, group in grouped(faults, "model", "fault"):
        harmful = [r for r in group if r["harmful"]]
        rows.append((*label, len(group), len(harmful), tally(harmful, "verdict")))
    table(["Models", "Faults", "Form", "Planted", "Harmful", "Their verdicts"], rows)
    for record in correct:
        name = f"{record['model']} in {record['form']}"
        if least_sqnr([record]) < SHIPPABLE_DB:
            print(f"{name} is too poor to call correct: {least_sqnr([record]):.1f} dB.")
        if not record["stands"]:
            print(f"{name} did not pass without a fault, so none was planted in it.")
    faults = [r for r in faults if r["verdict"] != UNJUDGED]
    lowered = [r for r in faults if r["form"] not in ("plain", "optimized")]
    gross = [r for r in lowered if r["harmful"] and r["sqnr"] < GROSS_BELOW_DB]
    for words, trials in (
        ("faults that failed", [r for r in faults if r["verdict"] == "fail"]),
        ("gross faults among float16 or quantised layers", gross),
    ):
        right = sum(bool(set(r["blame"][:2]) & set(r["guilty"])) for r in trials if r["blame"])
        print(f"Of {len(trials)} {words}, {right} were blamed on their node.")
