from collections import deque


class Recorder:
    """A job that notes how each task ended."""

    def __init__(self, tasks):
        self.tasks, self.outcomes, self.reasons = deque(tasks), [], {}

    def fetched(self, task, summary):
        return "go"

    def performed(self, task, result):
        self.outcomes.append((task, result))

    def failed(self, task, cause, reason):
        self.outcomes.append((task, cause))
        self.reasons[task] = reason

    def tick(self):
        pass
