"""Time the kernels against their baselines, and print the tables."""

import argparse

import threadpoolctl
import torch

import ctrlfast as cf
from bench import report
from bench.kernels import sweep, targets


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--part", choices=["targets", "sweep"], help="the default is both")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cf.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)

    def show(name: str, text: str) -> None:
        print(f"\n{text}", flush=True)
        if args.publish:
            report.publish(f"{args.device}-{name}", text)

    if args.part != "sweep":
        results = targets.measure(args.device)
        text = targets.table(results, args.device)
        if args.publish:
            picture = f"images/speed-{args.device}.png"
            targets.chart(results, args.device, report.DOCS / picture)
            text += f"\n\n![Speed over the tuned baseline, by case]({picture})"
        show("targets", text)
    if args.part != "targets":
        parts = (sweep.resources, sweep.classes, sweep.orders)
        show("sweep", "\n\n".join(part(args.device) for part in parts))


if __name__ == "__main__":
    main()
