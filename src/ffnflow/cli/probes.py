"""What `ffnflow doctor` runs: `python -m ffnflow.cli.probes PROBE RANKS`."""

import socket
import sys

import numpy as np

from ffnflow.errors import UserError
from ffnflow.runtime.comm import Comm, connect
from ffnflow.runtime.machine import import_tensorflow, was_given_gpu


def tensorflow(comm: Comm) -> str:
    import_tensorflow()
    import keras
    import tensorflow as tf

    total = tf.nn.conv3d(tf.ones((1, 3, 3, 3, 1)), tf.ones((3, 3, 3, 1, 1)), [1] * 5, "VALID")
    if total.numpy().item() != 27:
        raise UserError(f"a convolution gave {total.numpy().item()} in place of 27")
    return f"{tf.__version__}, with Keras {keras.__version__}"


def gpus(comm: Comm) -> str:
    import_tensorflow()
    import tensorflow as tf

    found = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    names = [details.get("device_name", "GPU") for details in found]
    if not names:
        though = ", though the job was given one" if was_given_gpu() else ""
        raise UserError(f"TensorFlow sees none{though}")
    return ", ".join(names)


def mpi(comm: Comm) -> str:
    count = int(comm.sum(np.ones(1))[0])
    if count != int(sys.argv[2]):
        raise UserError(f"{sys.argv[2]} ranks were started, but MPI sees a world of {count}")
    return f"{count} ranks on {', '.join(sorted(set(comm.allgather(socket.gethostname()))))}"


def horovod(comm: Comm) -> str:
    import_tensorflow()
    import tensorflow as tf

    from ffnflow.training.backends import horovod_average

    mean = horovod_average(comm)(tf.constant([float(comm.rank)])).numpy().item()
    if mean != (comm.size - 1) / 2:
        raise UserError(f"the mean of the ranks' numbers came out as {mean}")
    return f"{comm.size} ranks average a tensor"


if __name__ == "__main__":
    probe = {one.__name__: one for one in (tensorflow, gpus, mpi, horovod)}[sys.argv[1]]
    try:
        finding = f"works: {probe(connect() if probe in (mpi, horovod) else Comm())}"
    except UserError as error:
        finding = f"fails: {error}"
    sys.stdout.write(f"{finding}\n")  # in one piece, among the other ranks' lines
