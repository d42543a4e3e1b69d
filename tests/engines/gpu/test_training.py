"""Trainer on the GPU engine: its steps are right, and its state stays on the device."""

import numpy as np
import pytest

from tests.helpers.gpu_samples import BATCH, assert_trains_alike, trainer

# To the device: the batch, dropout's key and the update's three factors. Back: each sample's loss,
# and the count of classes that are out of range.
UPLOADS, DOWNLOADS = 6, 2


@pytest.mark.parametrize("precision", ["Float", "Half"])
def test_steps_through_cudnn_are_the_references(cupy, monkeypatch, precision):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    assert_trains_alike("cuda", precision)


def test_only_the_batch_and_the_loss_cross_to_and_from_cuda(standin, monkeypatch):
    monkeypatch.setenv("LAYERBOOK_CUDNN", "always")
    cupy, learner = standin.cupy, trainer("cuda")
    learner.step(*BATCH)
    cupy.uploads = cupy.downloads = 0
    standin.cudnn.calls.clear()
    learner.step(*BATCH)
    assert (cupy.uploads, cupy.downloads) == (UPLOADS, DOWNLOADS)
    assert "PoolingBackward" in {call.name for call in standin.cudnn.calls}


def test_only_the_batch_and_the_loss_cross_to_and_from_opencl(opencl, monkeypatch):
    learner, copy, to_host = assert_trains_alike("opencl"), opencl.cl.enqueue_copy, []

    def counted(queue, target, source):
        to_host.append(isinstance(target, np.ndarray))
        return copy(queue, target, source)

    monkeypatch.setattr(opencl.cl, "enqueue_copy", counted)
    learner.step(*BATCH)
    assert (to_host.count(False), to_host.count(True)) == (UPLOADS, DOWNLOADS)
