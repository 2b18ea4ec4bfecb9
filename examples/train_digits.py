"""Trains a small convolutional network, written in Tile, on handwritten digits.

The data are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak: 1,797 images of 8 by 8 pixels. It reaches at least 97% on a held-out fifth of them.

    pip install scikit-learn
    python examples/train_digits.py
"""

import time

import numpy as np
from sklearn.datasets import load_digits

import sessile

LAYERS = """
    Sums[n, y, x, c : N, H, W, C] = +(Images[n, y + i - 1, x + j - 1] * Filters[i, j, c]);
    Features = relu(Sums + Bias);
    Pooled[n, y, x, c : N, H / 2, W / 2, C] = >(Features[n, 2y + i, 2x + j, c]), i < 2, j < 2;
    Scores[n, d : N, D] = +(Pooled[n, y, x, c] * Dense[y, x, c, d]);
"""
INPUTS = "Images[N, H, W], Filters[I, J, C], Bias[C], Dense[PH, PW, C, D]"
SCORES = f"function ({INPUTS}) -> (Scores) {{ {LAYERS} }}"
LOSS = f"""function ({INPUTS}, Wanted[N, D]) -> (Loss) {{ {LAYERS}
    Logs = builtin_logsoftmax(Scores, N, D);
    Total[] = +(Logs[n, d] * Wanted[n, d]);
    Loss = -Total / N;
}}"""
STEP = """function (Weights, Velocity, Gradient, Rate) -> (NewWeights, NewVelocity) {
    NewVelocity = 0.9 * Velocity + Gradient;
    NewWeights = Weights - Rate * NewVelocity;
}"""
EPOCHS, BATCH, CHANNELS = 30, 32, 32


def train() -> float:
    """The accuracy on the held-out images."""
    random = np.random.default_rng(0)
    digits = load_digits()
    images, wanted = (
        (digits.images / 16).astype(np.float32),
        np.eye(10, dtype=np.float32)[digits.target],
    )
    held_out, training = np.split(random.permutation(len(images)), [len(images) // 5])

    shapes = {(3, 3, CHANNELS): 0.4, (CHANNELS,): 0.0, (4, 4, CHANNELS, 10): 0.03}
    weights = [scale * random.standard_normal(shape, np.float32) for shape, scale in shapes.items()]
    velocities = [np.zeros_like(each) for each in weights]
    gradient = sessile.grad(sessile.kernel(LOSS), wrt=["Filters", "Bias", "Dense"])
    step = sessile.kernel(STEP)
    for epoch in range(EPOCHS):
        order = random.permutation(training)
        rate = 0.1 * (1 - epoch / EPOCHS)
        for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            for number, slope in enumerate(gradient(images[batch], *weights, wanted[batch], 1.0)):
                weights[number], velocities[number] = step(
                    weights[number], velocities[number], slope, rate
                )
    scores = sessile.kernel(SCORES)(images[held_out], *weights)
    return float(np.mean(scores.argmax(axis=1) == digits.target[held_out]))


if __name__ == "__main__":
    start = time.perf_counter()
    accuracy = train()
    print(f"Accuracy on held-out digits: {accuracy:.1%}, after {time.perf_counter() - start:.1f} s")
