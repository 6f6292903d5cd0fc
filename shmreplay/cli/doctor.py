"""`shmreplay doctor`: what about this machine could hurt a run, and the remedy."""

from __future__ import annotations

import contextlib
import mmap
import os
import pwd
import re
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from shmreplay.cli import display, status, text
from shmreplay.cli.display import label
from shmreplay.coordinator import finding, registry
from shmreplay.storage import segments
from shmreplay.storage.segments import SHARED_MEMORY

_SMALL_BYTES = 1 << 30
_LAST_SYSTEM_USER = 999
_FIRST_KERNEL_TO_COLLAPSE = (6, 1)
_SYSTEMD_FOLDERS = ("etc", "run", "usr/local/lib", "usr/lib")  # the first has precedence


class Verdict(NamedTuple):
    finding: str
    remedy: str | None = None
    """None if all is well."""


def run(as_json: bool) -> None:
    root = Path("/")
    verdicts = {
        "shared_memory": check_shared_memory(),
        "logout": check_logout(root, os.geteuid()),
        "huge_pages": check_huge_pages(root, os.uname().release),
        "leftovers": check_leftovers(),
    }
    if as_json:
        checks = [
            {"name": name, "ok": verdict.remedy is None, **verdict._asdict()}
            for name, verdict in verdicts.items()
        ]
        text.print_json({"ok": all(check["ok"] for check in checks), "checks": checks})
        return
    rows = Table.grid(Column(), Column(style="cyan"), Column(overflow="fold"), padding=(0, 2))
    for name, (found, remedy) in verdicts.items():
        rows.add_row(
            Text("warn", "bold yellow") if remedy else Text("ok", "green"),
            name.replace("_", " "),
            Group(label(found), *([label(f"Remedy: {remedy}", "yellow")] if remedy else [])),
        )
    display.show(rows)


def check_shared_memory() -> Verdict:
    if not os.access(SHARED_MEMORY, os.W_OK):
        return Verdict(
            f"{SHARED_MEMORY} is missing, or this user cannot write to it",
            f"sudo mount -t tmpfs -o mode=1777 tmpfs {SHARED_MEMORY}",
        )
    free, total = segments.free_bytes(), segments.total_bytes()
    found = f"{SHARED_MEMORY} has {text.size(free)} free of {text.size(total)}"
    enlarge = f"`docker run --shm-size=8g`, or `sudo mount -o remount,size=75% {SHARED_MEMORY}`"
    if total < _SMALL_BYTES:
        return Verdict(f"{found}, which few tables fit in", f"enlarge it: {enlarge}")
    if free < total / 10:
        return Verdict(found, f"see what fills it with `shmreplay ls`, or enlarge it: {enlarge}")
    return Verdict(found)


def check_logout(root: Path, user_id: int) -> Verdict:
    if not (root / "run/systemd/system").is_dir():
        return Verdict("systemd does not run here, so a logout removes nothing")
    if user_id <= _LAST_SYSTEM_USER:
        return Verdict("systemd leaves the shared memory of root and system users alone")
    if not _logind_removes_ipc(root):
        return Verdict("RemoveIPC is off, so a logout removes nothing")
    with contextlib.suppress(KeyError):
        if (root / "var/lib/systemd/linger" / pwd.getpwuid(user_id).pw_name).exists():
            return Verdict("this user lingers, so a logout removes nothing")
    return Verdict(
        "when this user's last session ends, systemd removes its shared memory, and no new "
        "process can attach to a job that goes on",
        "`loginctl enable-linger`, or RemoveIPC=no in /etc/systemd/logind.conf",
    )


def _logind_removes_ipc(root: Path) -> bool:
    """Reads the first main file, then drop-ins by name, as logind does. The last setting wins."""
    folders = [root / folder / "systemd" for folder in _SYSTEMD_FOLDERS]
    main = [folder / "logind.conf" for folder in folders if (folder / "logind.conf").exists()][:1]
    drop_ins = {
        path.name: path for folder in folders[::-1] for path in folder.glob("logind.conf.d/*.conf")
    }
    values = ["yes"]
    for path in main + [drop_ins[name] for name in sorted(drop_ins)]:
        with contextlib.suppress(OSError):
            settings = path.read_text(errors="replace")
            values += re.findall(r"^[ \t]*RemoveIPC[ \t]*=[ \t]*(\w+)", settings, re.MULTILINE)
    return values[-1].lower() not in ("0", "no", "n", "false", "f", "off")


def check_huge_pages(root: Path, kernel: str) -> Verdict:
    cost = "so the first touch of each row is slower"
    setting = "sys/kernel/mm/transparent_hugepage/shmem_enabled"
    try:
        choices = (root / setting).read_text()
    except OSError:
        return Verdict(
            f"this kernel shows no transparent huge pages, {cost}",
            "none is needed, but for speed: a kernel with CONFIG_TRANSPARENT_HUGEPAGE",
        )
    if "[deny]" in choices:
        return Verdict(
            f"huge pages are denied to shared memory, {cost}", f"echo advise | sudo tee /{setting}"
        )
    if (page := mmap.PAGESIZE) != 4096:
        return Verdict(
            f"with pages of {page >> 10} KB, huge pages are too large for tables to use, {cost}",
            "none is needed, but for speed: a kernel with pages of 4 KB",
        )
    if segments.kernel_version(kernel) >= _FIRST_KERNEL_TO_COLLAPSE:
        return Verdict("tables get huge pages as they fill")
    mounts = [m.opts for m in psutil.disk_partitions(all=True) if m.mountpoint == SHARED_MEMORY]
    if "[force]" in choices or re.search("huge=(always|within_size)", "".join(mounts[-1:])):
        return Verdict(f"{SHARED_MEMORY} uses huge pages")
    return Verdict(
        f"Linux {kernel} cannot make huge pages on request, {cost}",
        f"Linux 6.1 or later, or `sudo mount -o remount,huge=within_size {SHARED_MEMORY}`",
    )


def check_leftovers() -> Verdict:
    if not os.path.isdir(SHARED_MEMORY):
        return Verdict("no server can have run here")
    faults, remedies = [], []
    refusals: list[str] = []
    servers = registry.scan(refusals)
    status.open_tables(servers, refusals)
    dead = [server for server in servers if not server.is_live()]
    if dead:
        held = text.size(sum(server.allocated_bytes() for server in dead))
        faults.append(f"{text.counted(len(dead), 'dead server holds', 'dead servers hold')} {held}")
        resume = ", unless you mean to resume" * any(server.can_resume() for server in dead)
        remedies.append(f"`shmreplay clean`{resume}")
    unlinked = finding.unlinked_servers()
    if unlinked:
        faults += [
            f"server {name!r} runs, but its segments' names are gone" for _, name in unlinked
        ]
        remedies.append("let the job end, or `shmreplay stop SERVER`")
    if refusals:
        faults += refusals
        remedies.append("use the release, the user and the container that started it")
    if not faults:
        return Verdict("no dead server has left anything")
    return Verdict("; ".join(faults), "; ".join(remedies))
