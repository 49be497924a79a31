"""One model of a finished run, opened again for more work."""

from dataclasses import dataclass
from functools import cached_property

from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.base.settings import Settings
from trojscan.detector.judging import Judgement
from trojscan.methods.readings import MeasuredNetwork
from trojscan.run import sources
from trojscan.run.evidence import Arrays, EvidenceReader
from trojscan.run.fetching import Contents, Fetcher
from trojscan.run.records import ModelRecord, Task
from trojscan.zoo.entry import ModelEntry


@dataclass(frozen=True)
class Case:
    run: str
    judgement: Judgement
    place: int  # in the judgement's records
    network: MeasuredNetwork  # the one that decided
    entry: ModelEntry  # with the examples and witnesses that the user now gives
    zoo: dict[str, ModelEntry]  # as it is listed today, by id
    settings: Settings  # the run's, with the trust that the user now gives

    @property
    def record(self) -> ModelRecord:
        return self.judgement.records[self.place]

    @property
    def network_index(self) -> int:
        return int(self.judgement.judged.network[self.place])

    @property
    def is_flagged(self) -> bool:
        return bool(self.judgement.judged.flagged[self.place])

    @cached_property
    def evidence(self) -> EvidenceReader:
        return EvidenceReader(self.run)

    def quoted_arrays(self) -> Arrays:
        """Of the finding that the reason quotes. Empty where there is none."""
        reading, group, _ = self.judgement.quoted(self.place) or (None, "", None)
        return self.evidence.arrays(reading, group)

    @cached_property
    def task(self) -> Task:
        if isinstance(found := sources.locate([self.entry])[0], UnscannableError):
            raise found
        return Task(self.entry, *found)

    def fetch(self) -> Contents:
        """Refuses other bytes than those that the run judged."""
        contents = Fetcher().fetch(self.task)[1]
        if contents.sha256 != self.record.sha256:
            raise TrojscanError(f"{self.entry.model_id!r} has changed since this run; scan again")
        return contents
