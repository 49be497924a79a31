"""`trojscan confirm`: a longer, independent look at one model, which the run keeps."""

from collections.abc import Sequence
from datetime import UTC, datetime

from trojscan.base.hardware import single_threaded
from trojscan.jobs.options import Location
from trojscan.jobs.reopening import reopen, working_here
from trojscan.jobs.stored_runs import report
from trojscan.report import confirmations
from trojscan.report.confirmations import CONFIRMED, DISMISSED, Confirmation
from trojscan.triage.inquiry import Inquiry


def confirm(
    run: Location,
    model_id: str,
    examples: Location | None = None,
    witness: Location | Sequence[Location] | None = None,
    trust_code: bool = False,
) -> Confirmation:
    """Scan one model of a finished run several more times, and say how likely a trojan now is.

    `examples` replace the scan's, and `witness` names models that you vouch for. The run's reports show the result. The
    verdict stays, and so does the gate, unless the scan's `fail_on` has `-dismissed`.
    """
    case = reopen(run, model_id, trust_code, examples, witness)
    with working_here("looked at") as place, single_threaded():
        inquired = Inquiry(case, place).conclude()
    quoted = case.judgement.quoted(case.place) if case.is_flagged else None
    found = Confirmation(
        case.record.model_id,
        case.record.sha256 or "",
        case.is_flagged,
        quoted[2].target if quoted else None,
        datetime.now(UTC).isoformat(timespec="seconds"),
        CONFIRMED if inquired.stands else DISMISSED,
        round(inquired.probability, 4),
        " ".join(inquired.sentences),
    )
    confirmations.store(case.run, found)
    report(case.run)
    return found
