"""The tests of `sessile.tensorflow`, which `test_tensorflow.py` runs in a process of their own."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import sessile
from sessile.isa.accelerators import gemmini
from sessile.tensorflow import function


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def assert_close(actual, expected, tolerance=1e-4):
    tf.nest.assert_same_structure(actual, expected)
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        if theirs is None:
            assert ours is None
            continue
        theirs = tf.convert_to_tensor(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(
            ours.numpy().astype(complex), theirs.numpy().astype(complex), tolerance, tolerance
        )


def programs_of(compiled):
    return [each for signature in compiled._signatures.values() for each in signature.call.programs]


def test_nested_arguments_control_flow_and_new_shapes():
    pair = collections.namedtuple("pair", "first second")

    def f(inputs, steps, scale=2.0, *, unused=None):
        x = inputs["x"]
        for _ in tf.range(steps):
            x = x * scale if tf.reduce_sum(x) > 0 else x + inputs["more"][0]
        return {"y": pair(x, None), "others": [tf.constant(1), tf.cast(x, tf.bfloat16), x[0] > 0]}

    fast = function(f)
    for rows, steps, scale in (2, 3, 2.0), (2, 3, 2.0), (5, 0, 2.0), (5, 2, 0.5):
        inputs = {"x": tf.random.normal([rows, 3]), "more": (np.ones(3, np.float32),)}
        arguments = inputs, tf.constant(steps), scale
        assert_close(fast(*arguments, unused=tf.ones(7)), f(*arguments))
    assert len(programs_of(fast)) == 3


def test_variables_are_read_and_updated():
    class Counter(tf.Module):
        def __init__(self):
            self.total, self.count = None, tf.Variable(0)

        @function
        def add(self, x, other):
            if self.total is None:
                self.total = tf.Variable(tf.zeros(2))
            self.count.assign_add(1)
            other.assign(self.total.assign_add(x) + other)

    first, second, other = Counter(), Counter(), tf.Variable([1.0, 1.0])
    for counter in first, second, first:
        assert counter.add(tf.constant([1.0, 2.0]), other) is None
    assert [first.count, second.count] == [2, 1]
    assert other.numpy().tolist() == [5, 9]


def test_only_an_operand_that_decides_a_shape_compiles_again():
    fast = function(lambda x, step, rows: tf.reshape(x, [rows, -1]) + step)
    for step, rows in (1, 2), (2, 2), (3, 3):
        result = fast(tf.range(6), tf.constant(step), tf.constant(rows))
        assert_close(result, tf.reshape(tf.range(6), [rows, -1]) + step)
    assert len(programs_of(fast)) == 2


def test_gradients_by_arguments_variables_and_captured_tensors():
    table, scale = tf.Variable(tf.random.normal([5, 3])), tf.Variable(2.0, trainable=False)
    small, large = tf.random.normal([3]), tf.random.normal([200, 3])

    def f(x, indices):
        scale.assign_add(1.0)
        y = tf.tanh(tf.gather(table, indices) * x * small + large[7]) * scale
        return y, tf.argmax(y), tf.signal.rfft(x)

    x, answers = tf.random.normal([2, 3]), []
    for run in function(f), f:
        scale.assign(2.0)
        with tf.GradientTape() as tape:
            tape.watch([x, small, large])
            y, _, spectrum = run(x * 2, tf.constant([1, 1]))
            loss = tf.reduce_sum(y * y) + tf.reduce_sum(tf.abs(spectrum))
        answers.append((loss, tape.gradient(loss, [x, table, small, large]), scale + 0))
    assert_close(*answers)


def test_the_gradient_sees_the_draws_of_its_call():
    fast, x = function(lambda x: tf.nn.dropout(x, 0.5)), tf.ones(4000)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fast(x)
    assert_close(tape.gradient(y, x), y)
    assert 0.9 < np.mean(y) < 1.1
    assert np.any(fast(x) != fast(x))


def test_draws_have_their_distributions_and_follow_the_seed():
    fast = function(
        lambda: (tf.random.normal([20000], 1, 2), tf.random.uniform([20000], -2, 3, tf.int32))
    )
    fast()
    tf.random.set_seed(1)
    normal, whole = fast()
    assert abs(np.mean(normal) - 1) < 0.1 and abs(np.std(normal) - 2) < 0.1
    assert np.all(np.abs(np.bincount(whole + 2) - 4000) < 300)
    tf.random.set_seed(1)
    assert_close(fast(), (normal, whole), 0)


def test_clear_errors():
    with pytest.raises(sessile.Error, match=r"(?s)XLA cannot lower.*AsString"):
        function(lambda x: tf.strings.length(tf.strings.as_string(x)))(tf.ones(2))
    with pytest.raises(sessile.Error, match="outer function"):
        tf.function(function(tf.sin))(tf.ones(2))
    x = tf.ones(2)
    with tf.GradientTape() as outer, tf.GradientTape() as inner:
        outer.watch(x), inner.watch(x)
        y = function(tf.sin)(x)
        with pytest.raises(sessile.Error, match="second derivative"):
            inner.gradient(y, x)


def test_a_keras_application():
    model = keras.applications.MobileNetV3Small(
        (32, 32, 3), weights=None, classes=10, classifier_activation=None
    )
    x = tf.random.uniform([16, 32, 32, 3], 0, 255)
    for layer in model.layers:
        layer.momentum = 0.0
    model(x, training=True)
    assert_close(function(model)(x), model(x), 2e-3)


def test_a_training_step():
    def train(wrap):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        model = keras.Sequential(
            [
                layers.Conv2D(4, 3, use_bias=False),
                layers.BatchNormalization(),
                layers.MaxPool2D(),
                layers.Flatten(),
                layers.Dense(3),
            ]
        )
        model.build((None, 8, 8, 1))
        optimizer = keras.optimizers.Adam(0.01)

        @wrap
        def step(x, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(
                    keras.losses.sparse_categorical_crossentropy(
                        labels, model(x, training=True), True
                    )
                )
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        x = np.random.default_rng(0).standard_normal((6, 8, 8, 1), np.float32)
        return [step(x, np.arange(6) % 3) for _ in range(4)], [
            tf.convert_to_tensor(each) for each in model.weights
        ]

    assert_close(train(function), train(tf.function), 1e-3)


def test_an_accelerator_as_the_target():
    weights = tf.Variable(np.arange(-128, 128, dtype=np.int8).reshape(16, 16))

    def f(x):
        return tf.matmul(tf.cast(x, tf.int32), tf.cast(weights, tf.int32))

    fast, x = function(f, target=gemmini()), np.ones((32, 16), np.int8)
    assert_close(fast(x), f(x), 0)
    assert programs_of(fast)[0].model.report()["accelerator"]["cost"] > 0


def test_an_accelerator_is_a_target():
    from sessile.isa import programs
    from sessile.isa.accelerators import attention_unit

    unit, x = attention_unit(), tf.ones((8, 8), tf.bfloat16)
    square = sessile.tensorflow.function(lambda x: x @ x, target=unit)
    assert (square(x).numpy() == 8).all()
    assert "matmul" in programs(unit)[0].assembly
    with pytest.warns(UserWarning, match="the host runs it all"):
        sessile.tensorflow.function(tf.sin, target=unit)(tf.ones(3))
