"""An image classifier in Flax Linen, on scikit-learn's digits. Run: jaxlayout train +recipe=linen_digits.yaml

The images are the UCI handwritten digits, collected by E. Alpaydin and C. Kaynak.
"""

import optax
from flax import linen as nn
from sklearn.datasets import load_digits


class Model(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, images, train):
        for _ in range(2):
            images = nn.Conv(self.channels, (3, 3), use_bias=False)(images)
            images = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(images))
        features = nn.Dropout(0.2, deterministic=not train)(images.reshape(len(images), -1))
        return nn.Dense(10)(features)


def loss(model, batch, *, keys, train):
    logits = model(batch["image"], train)
    error = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return error, {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}


def digits(split):
    images, labels = load_digits(return_X_y=True)
    items = [{"image": x.reshape(8, 8, 1) / 16, "label": y} for x, y in zip(images, labels, strict=True)]
    return items[:1500] if split == "train" else items[1500:]
