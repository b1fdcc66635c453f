import fastweights as fw


class Descent(fw.ops.Rule):
    uses_momentum = uses_decay = False

    def step(self, w, gradient, gates):
        return w.replace(value=w.value - gates.lr * gradient)
