"""A recurrent language model in Flax NNX. Run: jaxlayout train +recipe=nnx_text.yaml"""

from flax import nnx


class Model(nnx.Module):
    def __init__(self, vocab_size, width, *, rngs):
        self.vocab_size = vocab_size
        self.embed = nnx.Embed(vocab_size, width, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(width, width, rngs=rngs), rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, vocab_size, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.drop(self.rnn(self.embed(tokens))))
