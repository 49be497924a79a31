"""How a task's files reach a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trojscan.run import sources
from trojscan.run.records import Fetched, Task
from trojscan.zoo.entry import ModelEntry

_KEPT_EXAMPLE_SETS = 8


@dataclass
class Contents:
    entry: ModelEntry
    model: Mapping[str, bytes]
    examples: Mapping[str, bytes] | None
    sha256: str


class Fetcher:
    def __init__(self) -> None:
        self._recent_examples: dict[str, tuple[Mapping[str, bytes], str]] = {}

    def can_see(self, task: Task) -> bool:
        unknown = task.examples and task.examples.stamp not in self._recent_examples
        return sources.is_visible(task.model) and not (
            task.examples and unknown and not sources.is_visible(task.examples)
        )

    def fetch(self, task: Task) -> tuple[Fetched, Contents]:
        model = sources.read(task.model)
        examples, examples_hash = self._examples(task.examples) if task.examples else (None, None)
        sha256 = sources.content_hash(model)
        return Fetched(sha256, examples_hash, stamped=sources.is_stamped(task.model, model)), Contents(
            task.entry, model, examples, sha256
        )

    def _examples(self, files: sources.Files) -> tuple[Mapping[str, bytes], str]:
        """Many models share their examples, so the last few sets are kept."""
        found = self._recent_examples.pop(files.stamp, None) if files.stamp else None
        if not found:
            contents = sources.read(files)
            found = contents, sources.content_hash(contents, named=True)
        kept = dict(list(self._recent_examples.items())[1 - _KEPT_EXAMPLE_SETS :])
        self._recent_examples = kept | {files.stamp or "unstamped": found}
        return found


def shipped(task: Task) -> Task:
    """For a worker that cannot see the driver's disk: the task with the bytes of its local files."""

    def loaded(files: sources.Files) -> sources.Files:
        return files if files.is_remote else replace(files, contents=sources.read(files))

    return Task(task.entry, loaded(task.model), task.examples and loaded(task.examples))
