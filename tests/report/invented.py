"""The directory of a job too large and too long to run here. Its timelines are thinned by the recorder's own code."""

import math
import random
from pathlib import Path

import msgspec
from msgspec import structs

from stallwart.diagnose.engine import diagnose
from stallwart.diagnosis import Incident, Party
from stallwart.evidence.bundle import Evidence
from stallwart.report.timeline import Slot, Timeline, TimelineGpu, Track

STORED = Path(__file__).parent.parent / "stored"
BEGAN_AT = 1_790_000_000.0
WEEK = 7 * 86400


def stored_evidence(name):
    return msgspec.json.decode((STORED / f"{name}.evidence.json").read_bytes(), type=Evidence)


def save_incident(directory, evidence, output="", **changes):
    incident = Incident(**structs.asdict(diagnose(evidence)), detected_at=BEGAN_AT)
    directory.mkdir(parents=True)
    (directory / "diagnosis.json").write_bytes(msgspec.json.encode(structs.replace(incident, **changes)))
    (directory / "evidence.json").write_bytes(msgspec.json.encode(evidence))
    (directory / "output.log").write_text(output)
    return incident


def _stretch(ranks, start, end, samples, stalls, hot_rank):
    track, noise, width = Track(start), random.Random(ranks[0]), (end - start) / samples
    for number in range(1, samples + 1):
        now = start + number * width
        lost, pause = 0, 0
        for began, ended in stalls:
            if began < now and ended > now - width:
                lost, pause = min(now, ended) - max(now - width, began), int(min(now, ended) - began)
        busy = (1 - lost / width) * (0.6 if 0.30 < now / WEEK < 0.36 else 1)
        slot = Slot(now, pause, {rank: (round(2 * busy * width), pause) for rank in ranks})
        for index, rank in enumerate(ranks):
            heat = 62 + 4 * math.sin(now / 13751) + noise.random() * 6 + (20 * now / WEEK if rank == hot_rank else 0)
            usual = (97 - noise.random() * 4, 620 + noise.random() * 50, 71000, heat)
            idle = (100, 120, 71000, heat - 20)
            slot.gpus[index] = [
                (round(min(a, b) if lost else a), round(b if not busy else a), round(a * busy + b * (1 - busy)), 1)
                for a, b in zip(usual, idle, strict=True)
            ]
        track.add(slot)
    return track.stretch()


def large_job(directory, hosts, samples):
    """A week of 8 ranks a host, with a slow period, a pause of 90 s, and three hangs that end in an incident."""
    culprit = hosts * 5 + 1
    hangs = [(0.18 * WEEK, 0.18 * WEEK + 400), (0.62 * WEEK, 0.62 * WEEK + 9000), (WEEK - 300, WEEK)]
    stalls = [*hangs, (0.8 * WEEK, 0.8 * WEEK + 90)]
    (directory / "timelines").mkdir(parents=True)
    for host in range(hosts):
        ranks = list(range(8 * host, 8 * host + 8))
        timeline = Timeline(
            run_id=f"run{host}",
            host=f"dgx-{host:03}",
            began_at=BEGAN_AT,
            ranks=ranks,
            gpus=[TimelineGpu(index=rank % 8, name="NVIDIA H100 80GB HBM3", ranks=[rank]) for rank in ranks],
            whole=_stretch(ranks, 0, WEEK, samples, stalls, culprit),
            close_ups=[_stretch(ranks, WEEK - 450, WEEK, min(samples, 150), stalls, culprit)],
        )
        (directory / "timelines" / f"run{host}.json").write_bytes(msgspec.json.encode(timeline))
    evidence = stored_evidence("mismatched-collective")
    diagnosis, host = diagnose(evidence), f"dgx-{culprit // 8:03}"
    others = [rank for rank in range(8 * hosts) if rank != culprit]
    parties: list[Party] = [
        structs.replace(diagnosis.parties[0], ranks=[culprit], place=f"{host}, GPU {culprit % 8}"),
        structs.replace(diagnosis.parties[1], ranks=[rank for rank in others if rank % 8]),
        structs.replace(diagnosis.parties[2], ranks=[rank for rank in others if not rank % 8]),
    ]
    for number, (_, ended) in enumerate(hangs, 1):
        blamed = structs.replace(diagnosis.culprit, rank=culprit, host=host)
        changes = {"detected_at": BEGAN_AT + ended, "culprit": blamed, "parties": parties}
        save_incident(directory / f"incident-{number}", evidence, "step 1: loss 2.5\n" * 200, **changes)
    return culprit
