"""Sources for streams. Each sample says where it is from."""

import itertools

from asyncrdzv.torch import ElasticStream


def plain(lane, lanes, epoch):
    """Lanes of unequal lengths, with no state."""
    return (f"{lane}/{epoch}/{index}" for index in range(7 + 5 * lane))


class Packed:
    """Filters some documents, and packs the rest into samples of three words."""

    #: How many samples all lanes of this process have made
    made = 0

    def __init__(self, lane, lanes, epoch, documents=1500):
        self.name, self.documents = f"{lane}/{epoch}", documents + lane
        self.next, self.words = 0, []

    def __iter__(self):
        while True:
            while len(self.words) >= 3:
                sample, self.words = " ".join(self.words[:3]), self.words[3:]
                Packed.made += 1
                yield sample
            if self.next == self.documents:
                return
            if self.next % 7 != 3:
                length = 1 + self.next**2 % 11 % 6
                self.words += [f"{self.name}/{self.next}.{word}" for word in range(length)]
            self.next += 1

    def state_dict(self):
        return {"next": self.next, "words": self.words}  # The list is the live one.

    def load_state_dict(self, state):
        self.next, self.words = state["next"], state["words"]


def take(stream, steps):
    return list(itertools.islice(stream, steps))


def undisturbed(source, batch_size, steps, **options):
    return take(ElasticStream(source, batch_size, collate_fn=list, **options), steps)
