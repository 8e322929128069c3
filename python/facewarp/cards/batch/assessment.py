"""The status of each card, as a pure function of the stored state, and the recording of a reviewer's decision."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..faults import Fault, Reason, Status, compute_status, sort_reasons
from .owners import split_words
from .state import DirectoryInfo, DirectoryState, Person, ReviewDecision, UploadRecord, is_same_face

ERASED_PERSON = "an erased person"
"""Replaces an erased id in the reasons of other people's uploads."""
MAX_LISTED_IDS = 5
"""The number of other ids that one reason names."""


class Assessment(NamedTuple):
    """What the stored state implies for one upload."""

    status: Status
    reasons: tuple[Reason, ...]
    """Most severe first."""
    is_decided: bool
    """Whether `status` is a reviewer's."""
    is_printable: bool
    """This stays true for an earlier card when the upload becomes unreadable."""
    blocking_reason: str | None
    """Why no approval can make the card printable."""
    identity_faults: tuple[Fault, ...]
    failure: Reason | None
    """Why the last run rendered or wrote no card."""


type Assessments = dict[int, Assessment]
"""By record id."""


def assess_records(state: DirectoryState) -> Assessments:
    """Return the status of every record. This reads no file."""
    roster = state.index_roster()
    owners_by_digest = defaultdict[str, set[str]](set)
    for record in state.records.values():
        if record.render.card_digest:
            owners_by_digest[record.upload.digest].update(record.ownership.person_ids)
    file_owners = {digest: sorted(ids) for digest, ids in owners_by_digest.items() if len(ids) > 1}
    return {
        record.id: _assess_record(
            record, state.info, roster.get(record.owner_id), file_owners.get(record.upload.digest, ())
        )
        for record in state.records.values()
    }


def _assess_record(
    record: UploadRecord, info: DirectoryInfo, owner: Person | None, file_owner_ids: Sequence[str]
) -> Assessment:
    render = record.render
    person_ids = record.ownership.person_ids
    reasons = list(render.reasons)
    blocking_reason = None
    if info.roster is not None and not owner:
        blocking_reason = "it is not assigned to exactly one person"
        if person_ids:
            reasons.append(
                Reason(Fault.DUPLICATE_IDENTITY, f"the roster gives it to {format_ids(person_ids)}", "reject")
            )
        else:
            reasons.append(Reason(Fault.NOT_ON_ROSTER, "", "reject"))
    if not render.card_digest:
        blocking_reason = "it has no card"
    elif info.options and render.card_size != info.options.card_size:
        blocking_reason = "its card has an earlier run's size"
        reasons.append(Reason(Fault.OUTDATED_SIZE, "an earlier run made this card; run again with its photo"))

    identity_reasons = _list_identity_reasons(record, info, owner, file_owner_ids) if owner else []
    identity_faults = tuple(dict.fromkeys(reason.fault for reason in identity_reasons))
    reasons += identity_reasons

    decision = record.decision
    is_approval = decision and decision.status == "ok"
    if (
        decision
        and is_approval
        and (blocking_reason or not _is_approval_valid(decision, record, owner, identity_faults))
    ):
        decision = None
    status = decision.status if decision else compute_status(reasons)
    is_printable = status == "ok" and not blocking_reason

    failure = record.failure
    if record.conflicting_name and not failure:
        detail = f"{record.conflicting_name} is not as facewarp wrote it; move it away, and run again"
        failure = Reason(Fault.NO_CARD, detail, "reject")
    if failure:
        reasons.insert(0, failure)
        status = "reject"
    is_decided = decision is not None and decision.status == status
    return Assessment(
        status, sort_reasons(reasons), is_decided, is_printable, blocking_reason, identity_faults, failure
    )


def _list_identity_reasons(
    record: UploadRecord, info: DirectoryInfo, owner: Person, file_owner_ids: Sequence[str]
) -> list[Reason]:
    reasons = []
    former_name = record.ownership.person_name
    if not is_same_holder(former_name, owner.name):
        # A shared word suggests a corrected spelling or a new surname, so the holder is not yet asked for a photo.
        status: Status = "review" if {*split_words(former_name)} & {*split_words(owner.name)} else "reject"
        reasons.append(Reason(Fault.NAME_CHANGED, f"the id was {former_name}'s when this photo arrived", status))
    if not record.render.card_digest:
        return reasons

    other_ids = [person_id for person_id in file_owner_ids[: MAX_LISTED_IDS + 1] if person_id != owner.id]
    other_count = max(len(file_owner_ids) - 1, 0)
    if record.duplicates_erased_person:
        other_ids.append(ERASED_PERSON)
        other_count += 1
    if other_ids:
        reasons.append(Reason(Fault.DUPLICATE_IDENTITY, f"the same file as {format_ids(other_ids, other_count)}"))

    if info.checks_identity:
        check = record.identity
        if not check or check.person_id != owner.id:
            reasons.append(Reason(Fault.IDENTITY_NOT_CHECKED, "run again with the gallery"))
        elif not is_same_face(check.eyes, record.render.eyes):
            reasons.append(Reason(Fault.IDENTITY_NOT_CHECKED, "another face was compared with the gallery"))
        else:
            reasons += check.reasons
            if check.duplicate_face_ids:
                detail = f"the same face as {format_ids(check.duplicate_face_ids)}"
                reasons.append(Reason(Fault.DUPLICATE_IDENTITY, detail))
    return reasons


def _is_approval_valid(
    approval: ReviewDecision, record: UploadRecord, owner: Person | None, identity_faults: Collection[Fault]
) -> bool:
    """Return whether the id, its holder, the face and the identity faults are those that the reviewer saw."""
    if owner and not (approval.person_id == owner.id and is_same_holder(approval.person_name, owner.name)):
        return False
    if record.adjustments.eyes and not is_same_face(record.adjustments.eyes, record.render.eyes):
        return False  # the card does not yet show the face that the user chose
    if is_same_face(approval.eyes, record.render.eyes):
        return all(fault in approval.accepted_faults for fault in identity_faults)
    return record.adjustments.eyes is not None and not identity_faults  # the user chose the new face


def is_same_holder(first_name: str, second_name: str) -> bool:
    """Compare names regardless of case, accents, punctuation and word order. An empty name matches any other."""
    if first_name == second_name or not (first_name and second_name):
        return True
    return sorted(split_words(first_name)) == sorted(split_words(second_name))


def format_ids(person_ids: Sequence[str], total_count: int | None = None) -> str:
    """Return the first few of `person_ids`, and the number of the rest, of which there are `total_count` in all."""
    listed_ids = person_ids[:MAX_LISTED_IDS]
    omitted_count = (total_count or len(person_ids)) - len(listed_ids)
    return ", ".join([*listed_ids, f"and {omitted_count} more"] if omitted_count else listed_ids)


def make_decision(
    record: UploadRecord, status: Status, roster: dict[str, Person], shown_faults: Iterable[Fault]
) -> ReviewDecision:
    """Return a decision on the current owner and face of `record`, by a reviewer who was shown `shown_faults`."""
    owner = roster.get(record.owner_id, Person(""))
    return ReviewDecision(status, owner.id, owner.name, record.render.eyes, tuple(shown_faults))


def store_decisions(state: DirectoryState, decisions: Iterable[tuple[UploadRecord, ReviewDecision | None]]) -> None:
    """Store each decision in its record. None withdraws a decision.

    A decision other than an approval also applies to the owner's unapproved copies of the same file.
    """
    copies = defaultdict[tuple[str, str], list[UploadRecord]](list)
    for record in state.records.values():
        if record.owner_id:
            copies[record.owner_id, record.upload.digest].append(record)
    for record, decision in decisions:
        duplicates = [] if _is_approval(decision) else copies[record.owner_id, record.upload.digest]
        others = [other for other in duplicates if other is not record and not _is_approval(other.decision)]
        for target in itertools.chain([record], others):
            target.decision = decision
            target.edit_count += 1


def _is_approval(decision: ReviewDecision | None) -> bool:
    return decision is not None and decision.status == "ok"
