"""A snapshot of format 1, which had a sample for each of three fixed heads."""

from typing import Any

from bidloop_contract.arrays import unpack
from streams.columns import unpack_tree

SAMPLES = {"clicks": "p_click", "buckets": "p_conversion", "values": "value"}


def read_snapshot(data: bytes) -> dict[str, Any]:
    stored, facts = unpack(data)
    if not isinstance(facts, dict):
        return dict(unpack_tree(data))
    groups: dict[str, dict[str, Any]] = {}
    for key, array in stored.items():
        group, _, name = key.rpartition(".")
        groups.setdefault(group, {})[name] = array.copy()
    heads = {
        name: {"link": link, "bias": bias, "copied": copied, **groups[name]}
        for name, (link, bias, copied) in facts["heads"].items()
    }
    if (shares := groups[""]["hazard_shares"]).shape[1]:
        heads["p_conversion"]["hazard_shares"] = shares
    teacher = {"layout": facts["fields"], "slots": groups[""]["slots"], "heads": heads}
    teacher |= {"vocabulary": facts["vocabulary"], "order": [*SAMPLES.values()], "outputs": None}
    time, cause, horizon = facts["cut"]
    return {
        "marks": [time, cause, {"p_conversion": horizon}],
        "teacher": teacher,
        "traffic": groups["traffic"],
        "samples": by_head(groups),
    }


def by_head(samples: dict[str, Any]) -> list[dict[str, Any]]:
    """Those from before a snapshot, and the gate's."""
    return [
        {head: samples[gate + name] for name, head in SAMPLES.items() if gate + name in samples}
        for gate in ("", "gate_")
    ]
