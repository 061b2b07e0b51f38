"""`ctrlfast check`, `bench` and `tune`. They need neither scikit-learn nor a framework."""

import argparse

import ctrlfast


def run(args: argparse.Namespace) -> int:
    """Call the function of the command's name. Each option is its argument of the same name."""
    options = {name: x for name, x in vars(args).items() if name not in ("command", "run", "json")}
    as_json = getattr(args, "json", False)
    report = getattr(ctrlfast, args.command)(**options, verbose=not as_json)
    if as_json:
        print(report.to_json())
    return 0 if report else 1
