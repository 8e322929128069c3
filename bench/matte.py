"""The matte's figures in docs/id-photos.md: python -m bench.matte PORTRAITS --modnet FILE [--only PART]

PORTRAITS is a directory tree of real portraits that neither the network nor its threshold was fitted on. Each of its
subdirectories is reported as a group.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import platformdirs

from facewarp.cards import Fault, make_card
from facewarp.io.discovery import find_photos
from facewarp.io.external_models import ExternalModel, load_external_model
from facewarp.io.images import read_image
from facewarp.localization import align, outline
from facewarp.localization.external_matte import predict_alpha
from facewarp.localization.segmentation import _segment_person
from training.matte.scoring import FORMAT, MAX_DAMAGE, ScoredCard, score_cards

from .timing import measure_min_times


def format_rate(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" + (f", {np.mean(flags):.0%}" if flags else "")


def print_row(name: str, cards: Sequence[ScoredCard]) -> None:
    is_damaged = [scored.damage > MAX_DAMAGE for scored in cards]
    is_ok = [scored.card.status == "ok" for scored in cards]
    is_uncertain = [any(reason.fault == Fault.UNCERTAIN_MATTE for reason in scored.card.reasons) for scored in cards]
    columns = [
        is_damaged,
        is_uncertain,
        [damaged for damaged, uncertain in zip(is_damaged, is_uncertain, strict=True) if not uncertain],
        list(itertools.compress(is_damaged, is_ok)),
    ]
    mean_error = np.mean([scored.mean_error for scored in cards])
    print(f"| {name} | {' | '.join(map(format_rate, columns))} | {mean_error:.3f} |")


def evaluate_damage(options: argparse.Namespace, modnet: ExternalModel) -> None:
    """With --keep, the cards are saved for inspection."""
    cards = list(score_cards(options.portraits, modnet, options.cache))
    print("| photos | damaged | uncertain matte | damaged, of the others | damaged, of `ok` cards | mean error |")
    print("| --- " * 6 + "|")
    for name, group in itertools.groupby(
        cards, lambda scored: scored.path.relative_to(options.portraits).parts[:-1][:1]
    ):
        print_row("".join(name), list(group))
    for name, is_plain in ("plain backgrounds", True), ("busy backgrounds", False):
        print_row(name, [scored for scored in cards if scored.is_plain == is_plain])
    print_row("all", cards)
    for index, scored in enumerate(cards if options.keep else ()):
        name = f"{index}-{scored.card.status}-{scored.damage:.3f}.jpg"
        scored.card.save(options.keep / name, overwrite=True)


def measure_times(options: argparse.Namespace, modnet: ExternalModel) -> None:
    """Our time covers the crop, the network, the crown and the refinement. MODNet's covers its resize and network."""
    image = read_image(find_photos([options.portraits])[0].path)
    card = make_card(image, FORMAT)
    eyes = card.framing.project_eyes(card.face, FORMAT.size)
    aligned = align(image, card.face, FORMAT.size, eyes).pixels
    seconds = measure_min_times(
        {
            "ours": lambda: _segment_person(image, card.face, None).aligned_matte(aligned, eyes),
            "refinement": lambda: outline(image, card.face).aligned_matte(aligned, eyes),
            "MODNet": lambda: predict_alpha(modnet, aligned),
        },
        options.rounds,
    )
    print(", ".join(f"{name} {1000 * value:.1f} ms" for name, value in seconds.items()))
    print(f"our matte's time over MODNet's: {seconds['ours'] / seconds['MODNet']:.3f}")


PARTS = {"damage": evaluate_damage, "time": measure_times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("portraits", type=Path)
    parser.add_argument("--modnet", required=True, metavar="FILE", help="the reference model")
    parser.add_argument("--only", choices=list(PARTS))
    parser.add_argument("--cache", type=Path, default=platformdirs.user_cache_path("facewarp") / "reference-mattes")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the cards")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    modnet = load_external_model("modnet", options.modnet)
    for name in [options.only] if options.only else PARTS:
        PARTS[name](options, modnet)


if __name__ == "__main__":
    main()
