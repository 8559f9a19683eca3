"""The rule for when an operator must approve the replacement of an expert."""

from cloud_hub.storage.tables import ExpertRow
from schemas.rollouts import RolloutMode

TEACHER_LABELS_REASON = "it replaces your model, but was evaluated only on teacher labels"


def find_approval_reason(
    replaced_expert: ExpertRow | None, is_user_labeled: bool, mode: RolloutMode | None
) -> str | None:
    """Return why replacing `replaced_expert` needs approval, or None if it does not.

    Teacher labels are not ground truth, so an expert from the user's labels is replaced without approval only if the
    evaluation frames were labeled by the user (`is_user_labeled`). `mode` is the group's mode, which restricts only
    the hub's own changes: pass None for an operator's push.
    """
    if replaced_expert and replaced_expert.has_user_labels and not is_user_labeled:
        return TEACHER_LABELS_REASON
    return None if mode in (None, "automatic") else "the group's mode is not automatic"
