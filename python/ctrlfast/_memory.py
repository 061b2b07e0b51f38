"""Refusing work that cannot fit in memory."""

import os


def check_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse work that needs more memory than the machine has, before any is allocated."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if n_bytes > installed:
        raise ValueError(
            f"{what} would take {n_bytes / 1e9:,.0f} GB of memory, and this machine has "
            f"{installed / 1e9:,.0f} GB: {remedy}"
        )
