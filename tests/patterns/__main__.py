"""Run many seeds, and save the cases that fail: `python -m tests.patterns 1000:11000 failures`."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from tests.patterns.cases import save_case
from tests.patterns.oracle import check_seed, excessive_excuses
from tests.patterns.runtime import Worker


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", help="a count, or a range such as 1000:11000")
    parser.add_argument("folder", type=Path, help="where the cases that fail are saved")
    arguments = parser.parse_args()

    worker, outcomes = Worker(), []
    for seed in range(*map(int, arguments.seeds.split(":"))):
        outcome = worker.run(check_seed, seed)
        outcomes.append(outcome)
        if len(outcomes) % 250 == 0:
            print(f"{len(outcomes)} seeds done", flush=True)
        for case, faults in outcome.failures:
            name = f"seed_{seed}" if case.source == case.model else f"seed_{seed}_export"
            save_case(case, arguments.folder, name)
            print(f"{name} ({case.about}): {' '.join(faults[0].split())}", flush=True)
    worker.close()

    failing = sum(bool(outcome.failures) for outcome in outcomes)
    print(f"{failing} of {len(outcomes)} seeds fail, in {sum(outcome.seconds for outcome in outcomes):.0f} CPU seconds")
    print("Feeds compared:", dict(sum((outcome.compared for outcome in outcomes), Counter())))
    excessive = excessive_excuses(outcomes)
    for excuse, count in Counter(excuse for outcome in outcomes for excuse in outcome.excuses).most_common():
        print(f"{count:6} seeds: {excuse}{', ABOVE THE CEILING' * (excuse in excessive)}")
    return int(bool(failing or excessive))


if __name__ == "__main__":
    sys.exit(main())
