"""Race Ovenbird against other engines on this machine. The models are made on first use."""

import argparse
import importlib
import pkgutil
from pathlib import Path

import platformdirs

from benchmarks import races, report
from benchmarks.harness import Setup
from benchmarks.models import FILES
from ovenbird.base.host import usable_cores


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(races.__path__)]
    home = platformdirs.user_cache_path("ovenbird-benchmarks")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("races", nargs="+", choices=[*names, "models", "report"], metavar="RACE", help=(
        f"{', '.join(names)}; `models` only makes the files, and `report` writes the results as a table"
    ))  # fmt: skip
    parser.add_argument("--files", nargs="+", choices=FILES, default=(), metavar="FILE", help=", ".join(FILES))
    parser.add_argument("--models", type=Path, default=home, help="the models' folder (default: %(default)s)")
    parser.add_argument("--results", type=Path, help="the JSON file to update (default: results.json among the models)")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for each side (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="of each race (default: %(default)s)")
    parser.add_argument("--ik", type=Path, metavar="PATH", help="the llama-bench of ik_llama.cpp, as a peer")
    parser.add_argument("--llama-tools", type=Path, metavar="PATH", help="the folder with llama.cpp's programs")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    peers = (arguments.ik, arguments.llama_tools)
    setup = Setup(arguments.models, arguments.threads, arguments.rounds, arguments.files, *peers)
    results = arguments.results or arguments.models / "results.json"
    for name in arguments.races:
        if name == "models":
            for file in setup.chosen(*FILES):
                print(setup.model(file))
        elif name == "report":
            print(report.publish(results))
        else:
            for result in importlib.import_module(f"{races.__name__}.{name}").run(setup):
                print(" | ".join(report.cells(result)), report.verdict(result), flush=True)
                report.record(results, result, setup.threads)


if __name__ == "__main__":
    main()
