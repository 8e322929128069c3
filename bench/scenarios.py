"""Open-set scenarios: randomly drawn galleries, with the non-mated probes that are likeliest to be false positives."""

import csv
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from devtools.paths import DATA_DIRECTORY
from devtools.splits import Split, is_in_split, load_task
from training.people import list_held_out_people

from .faces import OCCLUDERS, FaceCache, ImageSpec

GALLERIES_PER_SCENARIO = 200
PROBES_PER_GALLERY = 10
"""The number of non-mated probes, and the maximum number of mated ones."""

_DEGRADED_LFW_PEOPLE = 60
# Two images show one person if both facewarp's cosine and the baseline's exceed these.
_MIN_DUPLICATE_COSINE = 0.4
_MIN_DUPLICATE_BASELINE_COSINE = 0.55

type Pool = dict[str, list[ImageSpec]]
"""Each person's images. The first is the one to enroll."""


class GallerySample(NamedTuple):
    """One random gallery and its probes. Pairs are (person, image)."""

    references: list[tuple[str, ImageSpec]]
    non_mated: list[ImageSpec]
    mated: list[tuple[str, ImageSpec]]


@dataclass(frozen=True)
class Scenario:
    """Galleries of `person_count` people of `pool`, among `distractor_count` people of `distractors`.

    The non-mated probes are the other people of `non_mated_pool`, which defaults to `pool`. The calibration's fit
    minimizes the FNIR of the scenarios that are marked `is_typical`, and hardly that of the others.
    """

    name: str
    pool: Pool
    person_count: int
    distractors: Pool | None = None
    distractor_count: int = 0
    photos_per_person: int = 1
    non_mated_pool: Pool | None = None
    is_typical: bool = False

    def sample_galleries(self, rng: Generator) -> Iterator[GallerySample]:
        photo_count = self.photos_per_person
        eligible = [person for person, specs in self.pool.items() if len(specs) >= photo_count]
        for _ in range(GALLERIES_PER_SCENARIO):
            people = rng.permutation(eligible)[: min(self.person_count, len(self.pool) - 2)].tolist()
            references = [(person, spec) for person in people for spec in self.pool[person][:photo_count]]
            if self.distractors:
                others = rng.permutation([person for person in self.distractors if person not in people])
                references += [(name, self.distractors[name][0]) for name in others[: self.distractor_count].tolist()]
            enrolled = {person for person, _ in references}
            candidates = [specs for name, specs in (self.non_mated_pool or self.pool).items() if name not in enrolled]
            non_mated = [candidates[index] for index in rng.integers(len(candidates), size=PROBES_PER_GALLERY)]
            mated = [(person, spec) for person in people for spec in self.pool[person][photo_count:]]
            yield GallerySample(
                references,
                [specs[rng.integers(len(specs))] for specs in non_mated],
                [mated[index] for index in rng.permutation(len(mated))[:PROBES_PER_GALLERY]],
            )


def iter_scenarios(split: Split, faces: FaceCache) -> Iterator[Scenario]:
    """Yield every scenario for the people of `split`. One whose data set is missing has an empty pool."""
    load_pool = functools.partial(_load_task_pool, split)
    lfw = load_pool("photos-lfw")
    bioid = load_pool("photos-bioid")
    unmasked = load_pool("photos-masks", excluded_group="masked")
    masked = load_pool("photos-masks", required_group="masked")
    orl = load_pool("crops-orl", excluded_group="covered")
    london = _load_london_pool(split, (3, 8))
    pools_and_sizes = {
        "LFW": (lfw, (1, 5, 30, 200)),
        "CFP": (load_pool("photos-cfp", excluded_group="profile"), (1, 5, 30, 100)),
        "BioID": (bioid, (1, 5)),
        "London": (_load_london_pool(split, (3, 8, 2, 4)), (1, 5, 30)),
        "masks, bare": (unmasked, (1, 5, 30)),
    }
    for name, (pool, sizes) in pools_and_sizes.items():
        yield from (Scenario(f"{name}, gallery of {size}", pool, size) for size in sizes)

    probe_conditions = {
        "frontal probes, CFP": ("photos-cfp", "frontal"),
        "profile probes, CFP": ("photos-cfp", "profile"),
        "covered probes, ORL": ("crops-orl", "covered"),
        "probes lit from past 77°, Yale B": ("crops-yaleb", "over-77"),
    }
    for name, (task_name, group) in probe_conditions.items():
        probes = load_pool(task_name, required_group=group)
        references = load_pool(task_name)
        pool = {person: [references[person][0], *specs] for person, specs in probes.items()}
        pool = {person: specs for person, specs in pool.items() if specs[0] != specs[1]}
        yield Scenario(name, pool, len(pool) * 3 // 4, non_mated_pool=probes, is_typical=True)
        yield Scenario(f"{name}, gallery of 1", pool, 1, non_mated_pool=probes)
    yield from (
        Scenario(f"probes in real masks, gallery of {size}", unmasked, size, non_mated_pool=masked) for size in (1, 30)
    )
    profiles = load_pool("photos-cfp", required_group="profile")
    yield from (Scenario(f"all in profile, CFP, gallery of {size}", profiles, size) for size in (1, 30))
    unlit = load_pool("crops-yaleb", required_group="over-77")
    yield from (Scenario(f"all lit from past 77°, Yale B, gallery of {size}", unlit, size) for size in (1, 5))

    lfw_subset = dict(list(lfw.items())[:_DEGRADED_LFW_PEOPLE])
    for kind in *OCCLUDERS, "blur":
        degraded = _degrade_pool(london, kind)
        yield Scenario(f"one of ten in {kind}, London", degraded, 1, london, 9)
        yield Scenario(f"one of ten in {kind}, LFW", _degrade_pool(lfw_subset, kind), 1, lfw, 9)
        yield from (Scenario(f"all in {kind}, London, gallery of {size}", degraded, size) for size in (1, 5, 30))
    yield Scenario("one of ten in a real mask", masked, 1, unmasked, 9)
    yield from (Scenario(f"all in real masks, gallery of {size}", masked, size) for size in (1, 5, 30))
    occluded_orl = load_pool("crops-orl", required_group="eyes")
    yield from (Scenario(f"all with eyes covered, ORL, gallery of {size}", occluded_orl, size) for size in (1, 5))
    yield Scenario("all in side light, Yale B, gallery of 1", load_pool("crops-yaleb", required_group="51-77"), 1)
    for name, pool in ("London", london), ("ORL", orl), ("BioID", bioid):
        yield Scenario(f"one of ten from another studio, {name}", pool, 1, lfw, 9)
    yield Scenario("compare in one studio, London, neutral", _load_london_pool(split, (3,)), 1)
    yield Scenario("compare in one studio, London, smiling", _load_london_pool(split, (8,)), 1)
    yield Scenario("compare in one studio, ORL", orl, 1)

    variants = {
        person: [ImageSpec(spec.path, kind) for spec in specs for kind in ("", "sunglasses", "mask", "glasses", "blur")]
        for person, specs in _load_london_pool(split, (3, 8, 2, 4, 7)).items()
    }
    for kind in "", "sunglasses":
        name = f"one with 25 photos, London {kind}".strip()
        yield Scenario(name, variants, 1, london, 9, 25, _degrade_pool(london, kind))
    yield Scenario("one with 25 photos, BioID", bioid, 1, lfw, 9, 25)
    yield from _iter_fairface_scenarios(split, faces)


def load_lfw_pool(directory: Path, split: Split) -> Pool:
    """Return up to two photos of each of LFW's people, except those that the data directory lists as aliases."""
    aliases_path = DATA_DIRECTORY / "lfw-aliases.txt"
    aliases = aliases_path.read_text("utf-8").split() if aliases_path.exists() else []
    return {
        path.name: list(map(ImageSpec, sorted(path.glob("*.jpg"))[:2]))
        for path in sorted(directory.iterdir())
        if path.is_dir() and path.name not in aliases and is_in_split(split, path.name)
    }


def drop_duplicate_identities(pool: Pool, faces: FaceCache) -> Pool:
    """Drop one person of each pair in whose photos the baseline confirms the same face. These are model-labelled."""
    images = [(person, spec) for person, specs in pool.items() for spec in specs]
    extracted = faces.extract([spec for _, spec in images])
    images = list(itertools.compress(images, extracted))
    embeddings = np.array([face.embedding for face in extracted if face])
    duplicates = set()
    for first, second in np.argwhere(np.triu(embeddings @ embeddings.T > _MIN_DUPLICATE_COSINE, 1)):
        (person, spec), (other_person, other_spec) = images[first], images[second]
        if (
            person != other_person
            and np.dot(*faces.embed_by_baseline([spec, other_spec])) > _MIN_DUPLICATE_BASELINE_COSINE
        ):
            duplicates.add(other_person)
    return {person: specs for person, specs in pool.items() if person not in duplicates}


def _iter_fairface_scenarios(split: Split, faces: FaceCache) -> Iterator[Scenario]:
    with (DATA_DIRECTORY / "faces-fairface.csv").open(encoding="utf-8") as file:
        labels = {row["file"]: row for row in csv.DictReader(file) if is_in_split(split, row["file"])}
    everyone = drop_duplicate_identities({name: [ImageSpec(DATA_DIRECTORY / name)] for name in labels}, faces)
    extracted = dict(zip(everyone, faces.extract([specs[0] for specs in everyone.values()]), strict=True))
    for kind in "sunglasses", "glasses":  # model-labelled
        wearers = {
            name: specs
            for name, specs in everyone.items()
            if (face := extracted[name]) and getattr(face.quality, kind) > 0.5
        }
        yield Scenario(f"one of ten in real {kind}, FairFace", wearers, 1, everyone, 9)
    groups: dict[str, Pool] = defaultdict(dict)
    for name, specs in everyone.items():
        age_groups = {"0-2": ["children", "babies"], "3-9": ["children"]}.get(labels[name]["age"], [])
        for group in labels[name]["race"], *age_groups:
            groups[group][name] = specs
    for group, pool in sorted(groups.items()):
        others = {name: specs for name, specs in everyone.items() if name not in pool}
        yield from (Scenario(f"FairFace {group}, gallery of {size}", pool, size) for size in (1, 30))
        yield Scenario(f"FairFace {group}, 3 among 27 others", pool, 3, others, 27)


def _load_task_pool(split: Split, name: str, required_group: str = "", excluded_group: str | None = None) -> Pool:
    """The group arguments match substrings of a sample's group."""
    if not (DATA_DIRECTORY / f"{name}.csv").exists():
        return {}
    task = load_task(name)
    pool = defaultdict(list)
    for sample in *task.gallery, *task.probes:
        is_excluded = excluded_group is not None and excluded_group in sample.group
        if is_in_split(split, sample.person) and required_group in sample.group and not is_excluded:
            pool[sample.person].append(ImageSpec(sample.path))
    return dict(pool)


def _load_london_pool(split: Split, pose_numbers: Sequence[int]) -> Pool:
    return {
        person: [ImageSpec(DATA_DIRECTORY / "london" / f"{person}_{number:02}.jpg") for number in pose_numbers]
        for person in list_held_out_people(DATA_DIRECTORY)
        if is_in_split(split, person)
    }


def _degrade_pool(pool: Pool, degradation: str) -> Pool:
    return {person: [ImageSpec(spec.path, degradation) for spec in specs] for person, specs in pool.items()}
