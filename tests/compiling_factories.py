import time


def jax_function():
    import jax

    return jax.jit(lambda x: {"z": x * 2, "a": x})


def jax_with_float32_weights():
    import jax.numpy as jnp

    weight = jnp.ones((64, 4))
    return lambda x: x @ weight


def jax_slow_callback():
    import jax

    def wait(x):
        time.sleep(0.005)
        return x

    return lambda x: jax.pure_callback(wait, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def recompiles_later():
    import torch
    from factories import is_timed

    compiled, calls = torch.compile(lambda x: x + 1, backend="eager", dynamic=False), [0]

    def model(x):
        calls[0] += is_timed()
        return compiled(x if calls[0] < 5 else x.double())

    return model


def keras_model():
    import keras

    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(3)])


def tf_function():
    import tensorflow as tf

    weight = tf.Variable(tf.fill((64,), 3.0))
    return tf.function(lambda x: x * weight)


def tf_strings():
    import tensorflow as tf

    return lambda x: tf.strings.to_number(tf.strings.as_string(x))
