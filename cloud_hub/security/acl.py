"""The broker's access list, from the topic table."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from cloud_hub.security.certificate_authority import HUB, OBSERVER
from schemas.topics import PREFIX, TOPICS

# A broker takes one connection for each name, so watchers that come and go take these in turn.
MONITORS = tuple(f"acclimate:monitor-{number}" for number in range(32))
# `doctor` plays these: two with just the rights of a device, and one that watches them.
STAND_INS, CHECKER = ("acclimate:check-a", "acclimate:check-b"), "acclimate:checker"
NOTICE = "Written by the hub. Changes are lost."


@dataclass(frozen=True)
class Rights:
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


def rights(
    groups: Mapping[str, str], observers: Iterable[str], revoked: Iterable[str], muted: Collection[str] = ()
) -> dict[str, Rights]:
    """`groups` gives each device's group."""
    watching = Rights(tuple(topic.path("+") for topic in TOPICS if topic.watchable))
    found = {HUB: Rights((f"{PREFIX}/up/#",), (f"{PREFIX}/down/#", f"{PREFIX}/fleet/#"))}
    found |= dict.fromkeys((OBSERVER, CHECKER, *MONITORS, *observers), watching) | dict.fromkeys(revoked, Rights())
    for device, group in [*zip(STAND_INS, STAND_INS, strict=True), *sorted(groups.items())]:
        reads = f"{PREFIX}/down/{device}/+", f"{PREFIX}/fleet/{group}/+"
        writes = tuple(topic.path(device) for topic in TOPICS if topic.direction == "up")
        found[device] = Rights(reads, () if device in muted else writes)
    return found


def for_mosquitto(everyone: Mapping[str, Rights]) -> str:
    """A certificate with no entry here can do nothing."""
    lines = [f"# {NOTICE}"]
    for name, theirs in everyone.items():
        rules = [*(f"topic read {path}" for path in theirs.reads), *(f"topic write {path}" for path in theirs.writes)]
        lines += [f"user {name}", *(rules or ["topic deny #"])]
    return "\n".join(lines) + "\n"


def for_emqx(everyone: Mapping[str, Rights]) -> str:
    """The first rule that matches decides. Other clients of the broker keep their own rules, outside our topics."""
    lines = [f"%% {NOTICE}"]
    for name, theirs in everyone.items():
        allowed = ("subscribe", theirs.reads), ("publish", theirs.writes)
        who = f'{{username, "{name}"}}'
        lines += [f"{{allow, {who}, {action}, {json.dumps(paths)}}}." for action, paths in allowed if paths]
        lines.append(f'{{deny, {who}, all, ["#", "$SYS/#"]}}.')
    return "\n".join([*lines, f'{{deny, all, all, ["{PREFIX}/#"]}}.']) + "\n"


WRITERS = {"mosquitto": for_mosquitto, "emqx": for_emqx}
