"""Queued work. It runs as late as it may, and the newest first, so that a missing wait gives a wrong result."""

import itertools

_serials = itertools.count()


class Work:
    def __init__(self, after=(), action=None, uses=()):
        """`uses` has the memory and the modules that the action needs."""
        self.after, self.action, self.uses = [work for work in after if work], action, uses
        self.serial, self.done = next(_serials), False


class Stream:
    last = None


class Event:
    mark = None
    """The work that its latest record stands for."""
    time = None

    def __init__(self, timed=False):
        self.timed = timed


class Queue:
    def __init__(self):
        self.pending = set()

    def add(self, after, action=None, uses=()):
        self.pending.add(work := Work(after, action, uses))
        return work

    def append(self, stream, action=None, uses=(), after=()):
        stream.last = self.add([stream.last, *after], action, uses)
        return stream.last

    def using(self, thing):
        return [work for work in self.pending if thing in work.uses]

    def finish(self, works):
        """Runs these and what they wait for, and nothing else."""
        stack = [Work(works)]
        while stack:
            if waiting := [work for work in stack[-1].after if not work.done]:
                stack.append(max(waiting, key=lambda work: work.serial))
                continue
            work = stack.pop()
            self.pending.discard(work)
            action, work.done, work.action, work.after = work.action, True, None, []
            if action:
                action()
