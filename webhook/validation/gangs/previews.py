"""Describes, for a dry run, whether a gang would be placed."""

from gpuslice.core.errors import counted
from gpuslice.core.native_quota import CHARGED
from webhook.validation.gangs.outlook import Outlook
from webhook.validation.quota_room import Short


def is_forming(outlook: Outlook) -> bool:
    return outlook.preview is not None and outlook.preview.is_forming


def would_start(outlook: Outlook) -> bool:
    found = outlook.preview
    return found is not None and found.fits and not found.missing and not outlook.endless


def gang_lines(outlook: Outlook, short: Short | None) -> list[str]:
    """`short` is what a quota would do to the pods of one of its templates."""
    found, gang = outlook.preview, f"gang {outlook.members.gang}"
    if found is None:
        return []
    if outlook.endless:
        return [f"{gang} would never be whole, so its pods would wait"]
    if short and short.over.cap.key == CHARGED:
        spare = max(0, found.bound + sum(each.pods for each in outlook.new) - found.size)
        if short.needed - short.fitting > spare:
            return [f"{gang} would lack members, so none will start: {short}"]
    if found.missing:
        has = f"would have {found.size - found.missing} of its {found.size} members"
        lines = [f"{gang} {has}, and waits for {found.missing} more; if those are alike, {found.room}"]
    else:
        frees_room = not {*outlook.turnover.gone} <= {*outlook.turnover.waiting}
        lines = [f"{gang}{', once its old pods go' if frees_room else ''}: {found.room}"]
    if found.most_ever is not None:
        lines.append(f"it can never be placed in this cluster: {found.never}")
    if found.growth and not found.over_quota:
        lines.append(found.growth.outlook("it"))
    if found.victims and not found.missing:
        # Whoever may create a pod can ask for a preview, and need not be allowed to read other namespaces.
        evicted = counted(len(found.victims), "lower-priority pod")
        lines.append(f"it could preempt {evicted} to place all of it, disruption budgets allowing")
    return lines


def unweighed_of(outlook: Outlook) -> list[str]:
    if outlook.preview is None:
        return ["that its pods are placed as a gang"]
    copies = max(batch.owners for batch in outlook.members.batches) if outlook.members.is_per_owner else 1
    others = [f"its {counted(copies - 1, 'other gang')}"] if copies > 1 else []
    return [*others, *outlook.preview.not_considered]
