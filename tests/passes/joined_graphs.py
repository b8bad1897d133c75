"""Random models that split, upsample and concatenate the same few tensors again and again."""

import itertools

from tests.passes.random_graphs import Generator, random_model


class JoinGenerator(Generator):
    def first_shape(self):
        return self.pick(1, 2), self.pick(3, 8, 16), self.pick(2, 4), self.pick(2, 4, 6)

    def draws(self):
        own = [name for name in vars(JoinGenerator) if name.startswith("join_")]
        return own * 2 + ["draw_concat", "draw_slice", "draw_batch_norm", "draw_activation", "draw_binary"]

    def layer(self, x, filters=None):
        """A result with the picture's size."""
        channels, filters = x.shape[1], filters or self.pick(1, 3, 8, 12, 16, 16, 32)
        match (
            self.pick("1x1", "1x1", "3x3", "groups", "pool", "norm") if filters == channels else self.pick("1x1", "3x3")
        ):
            case "pool":
                return self.node("MaxPool", [x], kernel_shape=[3, 3], pads=[1] * 4)
            case "norm":
                return self.node("Softmax", [x], axis=1)
            case kind:
                size, groups = (
                    1 if kind == "1x1" else 3,
                    self.pick(channels, 2 - channels % 2) if kind == "groups" else 1,
                )
                inputs = [x, self.weights(filters, channels // groups, size, size), self.weights(filters)]
                y = self.node("Conv", inputs, (x.shape[0], filters, *x.shape[2:]), pads=[size // 2] * 4, group=groups)
                return self.pick(lambda y: y, self.draw_activation)(y)

    def beside(self, x):
        return [t for t in self.tensors if (t.shape[0], t.shape[2:]) == (x.shape[0], x.shape[2:])]

    def joined(self, parts, axis=1):
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.node("Concat", parts, shape, axis=axis)

    def channels(self, x, start, stop):
        return self.node("Slice", [x, [start], [stop], [1]], (x.shape[0], stop - start, *x.shape[2:]))

    def used(self, x):
        draws = self.layer, self.layer, lambda x: self.layer(x, x.shape[1]), self.draw_batch_norm, lambda x: x
        return self.pick(*draws)(x)

    def join_split(self, x):
        if len(x.shape) == 4:
            y = self.layer(self.layer(x, filters := self.pick(6, 16, 24, 32)), filters)
            cuts = sorted({0, filters, filters // 2, self.pick(0, 1, filters // 4)})
            parts = [self.channels(y, *span) for span in itertools.pairwise(cuts)]
            parts.append(self.layer(self.pick(*parts)))
            del parts[(at := self.random.randrange(len(parts))) : at + self.pick(0, 1)]
            return self.used(self.joined(parts[:: self.pick(1, 1, -1)]))

    def join_growing(self, x):
        if len(x.shape) == 4:
            parts, at_end = [self.layer(x)], self.pick(True, True, False)
            for _ in range(self.pick(2, 3)):
                new = self.layer(self.pick(lambda x: x, self.draw_batch_norm)(self.joined(parts)), self.pick(3, 8, 16))
                parts = [*parts, new] if at_end else [new, *parts]
            return self.used(self.joined(parts))

    def join_any(self, x):
        if len(x.shape) == 4:
            parts = [x, *self.random.choices(self.beside(x), k=self.pick(1, 2))]
            self.random.shuffle(parts)
            return self.used(self.joined(parts))

    def join_upsampled(self, x):
        if len(x.shape) == 4 and not x.shape[2] % 2 and not x.shape[3] % 2:
            source = self.pick(self.layer, self.draw_batch_norm, lambda x: x)(x)
            shape = (x.shape[0], source.shape[1], x.shape[2] // 2, x.shape[3] // 2)
            source = self.pick(lambda x: self.node("Conv", [x, self.weights(shape[1], shape[1], 1, 1)]), lambda x: x)(
                source
            )
            small = self.node(self.pick("MaxPool", "AveragePool"), [source], shape, kernel_shape=[2, 2], strides=[2, 2])
            shape = (*shape[:2], *x.shape[2:])
            parts = [self.node("Resize", [small, None, None, shape], shape), self.pick(*self.beside(x))]
            return self.used(self.joined(parts[:: self.pick(1, -1)]))

    def join_levels(self, x):
        if len(x.shape) == 4:
            batch, widths, levels = x.shape[0], (self.pick(4, 16), self.pick(1, 5, 8)), []
            for y in x, self.pick(*(t for t in self.tensors if len(t.shape) == 4 and t.shape[0] == batch)):
                shape = batch, sum(widths), y.shape[2] * y.shape[3]
                levels.append(self.node("Reshape", [self.joined([self.layer(y, n) for n in widths]), shape], shape))
            cells, cut = self.joined(levels, 2), widths[0] - self.pick(0, 0, 0, 1)
            bins = self.node("Softmax", [self.channels(cells, 0, cut)], axis=1)
            reach = self.node("Conv", [bins, self.weights(1, cut, 1)], (batch, 1, cells.shape[2]))
            return self.joined([reach, self.draw_activation(self.channels(cells, cut, sum(widths)))])


def joined_model(seed):
    return random_model(seed, 3, JoinGenerator)
