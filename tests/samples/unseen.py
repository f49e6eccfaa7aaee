"""Models that the inference is not written for, each with the rules that a person would give it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WIDTH, HEADS, LENGTH, VOCABULARY = 32, 4, 8, 64
COLUMNS, ROWS = "[...,tensor]", "[...,tensor,null]"


def data(split, kind="features"):
    rng = np.random.default_rng(0)
    shape = (8, 8, 3) if kind == "images" else (LENGTH, WIDTH)

    def item():
        tokens = rng.integers(VOCABULARY, size=(2, LENGTH), dtype="i4")
        return (
            {"x": tokens[0], "y": tokens[1]}
            if kind == "tokens"
            else {"x": rng.normal(size=shape).astype("f4")}
        )

    return [item() for _ in range(16)] if split == "train" else None


def loss(model, batch, *, keys, train):
    output = (jax.vmap(model) if type(model).__module__.endswith("equinox") else model)(batch["x"])
    if "y" not in batch:
        return jnp.mean((output - 0.5) ** 2)
    return -jnp.take_along_axis(jax.nn.log_softmax(output), batch["y"][..., None], -1).mean()


def attend(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


def mlp(h, hidden=4 * WIDTH, name=""):
    return nn.Dense(h.shape[-1], name=f"{name}down")(nn.gelu(nn.Dense(hidden, name=f"{name}up")(h)))


class Square(nnx.Module):
    """Square weights, with names that say nothing."""

    def __init__(self, residual, *, rngs):
        self.residual = residual
        self.m, self.z, self.a, self.k = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4))

    def __call__(self, h):
        for first, second in ((self.z, self.a), (self.m, self.k)):
            h = second(jnp.tanh(first(h))) + (h if self.residual else 0)
        return h


class Block(nn.Module):
    fusion: str

    @nn.compact
    def __call__(self, h, _=None):
        rows, x = h.shape[:2], nn.LayerNorm()(h)
        if self.fusion in ("repeated", "grouped"):
            q = nn.Dense(WIDTH, name="q")(x).reshape(*rows, HEADS, -1)
            k, v = (nn.Dense(WIDTH // 2, name=name)(x).reshape(*rows, HEADS // 2, -1) for name in "kv")
        else:
            qkv = nn.Dense(3 * WIDTH, name="qkv")(x)
        if self.fusion == "heads first":
            q, k, v = jnp.split(qkv.reshape(*rows, HEADS, -1), 3, -1)
        elif self.fusion == "split":
            q, k, v = (run.reshape(*rows, HEADS, -1) for run in jnp.split(qkv, 3, -1))
        elif self.fusion == "runs":
            q, k, v = (qkv.reshape(*rows, 3, HEADS, -1)[:, :, run] for run in range(3))
        elif self.fusion == "repeated":
            k, v = jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2)
        mixed = (
            jax.nn.dot_product_attention(q, k, v).reshape(h.shape)
            if self.fusion == "grouped"
            else attend(q, k, v)
        )
        h = h + nn.Dense(WIDTH, name="out")(mixed)
        return h + mlp(nn.LayerNorm()(h)), None


class Decoder(nn.Module):
    """Its embedding is tied, and its layers are scanned."""

    fusion: str

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH, name="embed")
        h = embed(tokens) + nn.Embed(LENGTH, WIDTH, name="position")(jnp.arange(LENGTH))
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return embed.attend(nn.LayerNorm()(stack(self.fusion, name="stack")(h, None)[0]))


class Vision(nn.Module):
    """A ViT, and then learnt queries that attend to its patches."""

    @nn.compact
    def __call__(self, images):
        h = nn.Conv(WIDTH, (2, 2), (2, 2))(images).reshape(len(images), -1, WIDTH)
        token = self.param("token", nn.initializers.normal(1), (1, 1, WIDTH))
        queries = self.param("queries", nn.initializers.normal(1), (1, 4, WIDTH))
        h = jnp.concatenate([jnp.tile(token, (len(h), 1, 1)), h], 1)
        h = h + nn.MultiHeadDotProductAttention(HEADS, name="own")(nn.LayerNorm()(h))
        h = h + mlp(nn.LayerNorm()(h))
        h = nn.MultiHeadDotProductAttention(HEADS, name="cross")(jnp.tile(queries, (len(h), 1, 1)), h)
        return nn.Dense(3)(h.mean(1))


class UNet(nn.Module):
    def block(self, h, time, width, name):
        inner = nn.Conv(width, (3, 3), name=f"{name}_first")(nn.silu(nn.GroupNorm(4)(h)))
        inner = nn.GroupNorm(4, name=f"{name}_norm")(
            inner + nn.Dense(width, name=f"{name}_time")(time)[:, None, None]
        )
        inner = nn.Conv(width, (3, 3), name=f"{name}_second")(nn.silu(inner))
        return inner + (h if h.shape[-1] == width else nn.Conv(width, (1, 1))(h))

    @nn.compact
    def __call__(self, images):
        time = jnp.sin(images.mean((1, 2, 3))[:, None] * jnp.arange(8))
        skip = self.block(nn.Conv(16, (3, 3))(images), time, 16, "a")
        h = self.block(nn.avg_pool(skip, (2, 2), (2, 2)), time, 32, "b")
        h = jax.image.resize(h, (*skip.shape[:3], 32), "nearest")
        return nn.Conv(3, (3, 3))(self.block(jnp.concatenate([h, skip], -1), time, 16, "c"))


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, h):
        for number in range(2):
            h = h + mlp(nn.LayerNorm()(h).swapaxes(1, 2), 2 * WIDTH, f"tokens{number}_").swapaxes(1, 2)
            h = h + mlp(nn.LayerNorm()(h), name=f"channels{number}_")
        return h


class StateSpace(nn.Module):
    """A selective state-space block."""

    @nn.compact
    def __call__(self, h):
        inner, states = 2 * WIDTH, 4
        x, gate = jnp.split(nn.Dense(2 * inner, name="up")(nn.RMSNorm()(h)), 2, -1)
        x = nn.silu(nn.Conv(inner, (3,), padding="CAUSAL", feature_group_count=inner, name="local")(x))
        rate, write, look = jnp.split(nn.Dense(2 + 2 * states, name="select")(x), [2, 2 + states], -1)
        rate = nn.softplus(nn.Dense(inner, name="rate")(rate))
        decay = jnp.exp(
            -rate[..., None] * jnp.exp(self.param("decay", nn.initializers.zeros, (inner, states)))
        )
        pairs = decay.swapaxes(0, 1), ((rate * x)[..., None] * write[:, :, None]).swapaxes(0, 1)
        _, each = jax.lax.scan(lambda s, p: (p[0] * s + p[1],) * 2, jnp.zeros_like(decay[:, 0]), pairs)
        return h + nn.Dense(WIDTH, name="down")(jnp.einsum("tbin,btn->bti", each, look) * nn.silu(gate))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, h):
        return nn.Dense(3, name="down")(nn.RNN(nn.GRUCell(2 * WIDTH, name="cell"))(h))


class Experts(nn.Module):
    @nn.compact
    def __call__(self, h):
        up, down = (
            self.param(n, nn.initializers.normal(0.1), (4, *s))
            for n, s in (("up", (WIDTH, 64)), ("down", (64, WIDTH)))
        )
        gates, chosen = jax.lax.top_k(jax.nn.softmax(nn.Dense(4)(h)), 2)
        shares = (jax.nn.one_hot(chosen, 4) * gates[..., None]).sum(-2)
        hidden = nn.gelu(jnp.einsum("btd,edf->btef", h, up)) * shares[..., None]
        return h + jnp.einsum("btef,efd->btd", hidden, down)


def _named(name, kind, rules, *options):
    module = "with_equinox" if name == "Stock" else "unseen"
    return [f"model._target_=tests.samples.{module}.{name}", f"+data.kind={kind}", *options], rules


_MLP = {"**/up/*": COLUMNS, "**/down/kernel": ROWS}
_DECODER = _MLP | {"**/out/kernel": ROWS, "embed/*": ROWS}
CASES = {
    **{
        f"square{' residual' * residual}": _named(
            "Square",
            "features",
            {"[z/*,m/*]": COLUMNS, "[a/kernel,k/kernel]": ROWS},
            f"+model.residual={residual}",
        )
        for residual in (False, True)
    },
    **{
        f"attention, {fusion}": _named(
            "Decoder", "tokens", _DECODER | {parts: COLUMNS}, f"+model.fusion='{fusion}'"
        )
        for parts, fusions in (
            ("**/qkv/*", ("heads first", "split", "runs")),
            ("[**/q/*,**/k/*,**/v/*]", ("repeated", "grouped")),
        )
        for fusion in fusions
    },
    "vision": _named(
        "Vision",
        "images",
        _MLP | {"[*/query/*,*/key/*,*/value/*]": ROWS, "*/out/kernel": "[tensor,null,null]"},
    ),
    "u-net": _named("UNet", "images", {"[*_first/*,*_time/*,*_norm/*]": COLUMNS, "*_second/kernel": ROWS}),
    "mixer": _named("Mixer", "features", {"*_up/*": COLUMNS, "*_down/kernel": ROWS}),
    "state space": _named(
        "StateSpace", "features", _MLP | {"[local/*,rate/*]": COLUMNS, "[select/kernel,decay]": ROWS}
    ),
    "recurrent": _named("Recurrent", "features", {"cell/**": COLUMNS, "down/kernel": ROWS}),
    "experts": _named("Experts", "features", {"up": COLUMNS, "down": ROWS}),
    "equinox": _named(
        "Stock",
        "tokens",
        {
            "[**/query_proj/*,**/key_proj/*,**/value_proj/*,**/layers/0/*,embed/*,head/*]": "[tensor,...]",
            "[**/output_proj/weight,**/mlp/layers/1/weight]": COLUMNS,
        },
    ),
}


def by_hand(rules):
    return [
        f"+layout.params.r{n}={{match:{match},spec:{spec}}}" for n, (match, spec) in enumerate(rules.items())
    ]
