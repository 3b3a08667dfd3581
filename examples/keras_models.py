"""Time the gradients of four Keras image classifiers, with random weights.

    python examples/keras_models.py resnet50 --batch-size 4 --input-size 224 --classes 100

Any other option goes to `spanbench profile`. Each function here is also a model for any command,
as in `spanbench run examples/keras_models.py:vit`, sized by $INPUT_SIZE and $CLASSES.
"""

import argparse
import os
import sys

PATCH_SIZE = 16


def resnet50():
    return _application("ResNet50")


def vgg16():
    return _application("VGG16")


def mobilenet_v2():
    return _application("MobileNetV2")


def vit(width=384, depth=12, heads=6):
    """ViT-S/16, with mean pooling in place of a class token."""
    import keras
    from keras import layers

    class Positions(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape[1:], "random_normal", name="embeddings")

        def call(self, tokens):
            return tokens + self.table

    image = keras.Input(_input_shape(), name="image")
    x = layers.Conv2D(width, PATCH_SIZE, strides=PATCH_SIZE, name="patches")(image)
    x = Positions(name="positions")(layers.Reshape((-1, width), name="tokens")(x))
    for block in (f"block{number}" for number in range(depth)):
        y = layers.LayerNormalization(name=f"{block}_norm1")(x)
        y = layers.MultiHeadAttention(heads, width // heads, name=f"{block}_attention")(y, y)
        x = layers.Add(name=f"{block}_add1")([x, y])
        y = layers.LayerNormalization(name=f"{block}_norm2")(x)
        y = layers.Dense(4 * width, activation="gelu", name=f"{block}_expand")(y)
        y = layers.Dense(width, name=f"{block}_project")(y)
        x = layers.Add(name=f"{block}_add2")([x, y])
    x = layers.GlobalAveragePooling1D(name="pool")(layers.LayerNormalization(name="norm")(x))
    return keras.Model(image, layers.Dense(_classes(), name="head")(x), name="vit")


def _application(name):
    import keras

    build = getattr(keras.applications, name)
    return build(weights=None, input_shape=_input_shape(), classes=_classes())


def _input_shape():
    side = int(os.environ.get("INPUT_SIZE", 224))
    return (side, side, 3)


def _classes():
    return int(os.environ.get("CLASSES", 1000))


def _main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", choices=("resnet50", "vgg16", "mobilenet_v2", "vit"))
    parser.add_argument("--batch-size", type=int, default=4, help="default: 4")
    parser.add_argument("--input-size", type=int, default=224, help="in pixels; default: 224")
    parser.add_argument("--classes", type=int, default=1000, help="default: 1000")
    given, others = parser.parse_known_args()
    if given.input_size < 32 or given.classes < 2:
        parser.error("these models need an --input-size of 32 or more, and 2 or more --classes")
    # Each pass calls the function in a new process, which inherits these.
    os.environ.update(INPUT_SIZE=str(given.input_size), CLASSES=str(given.classes))
    command = [sys.executable, "-m", "spanbench", "profile", f"{__file__}:{given.model}"]
    os.execv(sys.executable, [*command, "--backward", f"--batch-size={given.batch_size}", *others])


if __name__ == "__main__":
    _main()
