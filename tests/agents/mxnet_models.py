"""Imported only in MXNet's own environment."""

import sys

import mxnet as mx
import numpy as np

WEIGHT = np.random.default_rng(0).normal(size=(64, 10)).astype(np.float32)


def _linear(sequence):
    sequence.add(mx.gluon.nn.Dropout(0.5), mx.gluon.nn.Dense(10, use_bias=False))
    sequence.initialize(mx.init.Constant(mx.nd.array(WEIGHT.T)))
    return sequence


def hybrid():
    block = _linear(mx.gluon.nn.HybridSequential())
    block.hybridize()
    return block


def imperative():
    return _linear(mx.gluon.nn.Sequential())


if __name__ == "__main__":
    exported = hybrid()
    exported(mx.nd.zeros((1, 64)))
    exported.export(sys.argv[1], epoch=7)
