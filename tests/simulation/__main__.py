"""Play many simulated schedules, on all cores."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.simulation.world import play


def play_in_a_folder(seeds):
    with tempfile.TemporaryDirectory(prefix="jobgrid-simulation-") as folder:
        play(seeds, Path(folder))
    return len(seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    arguments, started = parser.parse_args(), time.monotonic()
    seeds = range(arguments.first, arguments.first + arguments.count)
    pool, played = ProcessPoolExecutor(os.cpu_count()), 0
    try:
        for count in pool.map(play_in_a_folder, [seeds[at : at + 250] for at in range(0, len(seeds), 250)]):
            played += count
            print(f"{played:,} schedules passed in {time.monotonic() - started:.0f} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
