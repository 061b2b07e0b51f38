"""Tables of results: printed, and on request written into the docs."""

import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def processor() -> str:
    """The CPU's name and the instruction set that the kernels use on it."""
    import cpuinfo

    import ctrlfast

    name = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    return f"{name} ({ctrlfast.info()['cpu_isa']})"


def publish(name: str, text: str, page: str = "results.md") -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->` on a page of docs/."""
    path = DOCS / page
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    old = path.read_text(encoding="utf-8")
    pattern = f"{re.escape(start)}.*?{re.escape(end)}"
    new, found = re.subn(pattern, lambda _: f"{start}\n{text}\n{end}", old, flags=re.DOTALL)
    if found != 1:
        raise ValueError(f"{path} must hold the markers {start} and {end} once")
    path.write_text(new, encoding="utf-8")
