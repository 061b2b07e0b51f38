"""Time the kernels against their baselines, and print the tables."""

import argparse
import sys

from bench import report
from bench.kernels import step, sweep, targets
from ctrlfast._diagnostics import frameworks
from ctrlfast._diagnostics.isolation import Worker


def _step(worker: Worker, args: argparse.Namespace) -> tuple[str, list[str]]:
    text, results = step.measure(worker, args.only)
    faults = [fault for found in results.values() for fault in found.faults]
    if args.publish and not faults:
        step.chart(results, report.DOCS / "images/speed-cpu.png")
    return f"{targets.caption('cpu')}\n\n{text}", faults


def _targets(worker: Worker, args: argparse.Namespace) -> tuple[str, list[str]]:
    results = targets.measure(worker, args.device, args.quick, args.only)
    if not args.quick:
        ceilings = worker.run(targets.ceilings, args.device)
        print(f"\n{targets.against_the_rest(results, args.device, *ceilings)}")
    faults = [fault for found in results.values() for fault in found.faults]
    return targets.against_tuned(results, args.device), faults


def _sweep(worker: Worker, args: argparse.Namespace) -> tuple[str, list[str]]:
    shapes = sweep.Sweep(worker, args.device, args.only)
    print(f"\n{shapes.orders()}\n")
    classes = shapes.classes()
    worker.stop()
    if not args.only:
        print(f"\n{sweep.resources(args.device)}")
    return classes, shapes.faults


PARTS = {"step": _step, "targets": _targets, "sweep": _sweep}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--part", choices=PARTS, help="the default is all")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name has it")
    parser.add_argument("--quick", action="store_true", help="time ctrlfast and tuned alone")
    parser.add_argument("--publish", action="store_true", help="write into docs/results.md")
    args = parser.parse_args()
    if args.publish and args.only:
        parser.error("--publish needs every case, so it does not take --only")
    parts = [name for name in PARTS if args.device == "cpu" or name != "step"]
    if args.part not in (None, *parts):
        parser.error(
            "on a GPU, time the whole step with `ctrlfast bench --normalize --device cuda`"
        )
    if args.device == "cuda" and (reason := frameworks.missing_gpu()):
        parser.error(reason)

    all_faults = []
    for name in [args.part] if args.part else parts:
        # One measurement that fails or hangs costs its own cells alone.
        with Worker(timeout=120, threads=1 if args.device == "cpu" else None) as worker:
            text, faults = PARTS[name](worker, args)
        print(f"\n{text}\n", flush=True)
        all_faults += faults
        if args.publish and not faults:
            report.publish(f"{args.device}-{name}", text)
    if all_faults:
        sys.exit("\n".join(["These went wrong, so their part is not fit to publish:", *all_faults]))


if __name__ == "__main__":
    main()
