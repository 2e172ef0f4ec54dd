# An FFN on the FIB-25 training sample, sized for two CPU cores. docs/credits.md says where to get
# the volume.
volumes:
  - name: upper
    role: train
    image: data/fib25/training_sample2.h5:raw
    labels: data/fib25/training_sample2.h5:labels
    box: "0:160,:,:"
  - name: lower
    role: validation
    image: data/fib25/training_sample2.h5:raw
    labels: data/fib25/training_sample2.h5:labels
    box: "160:250,:,:"
runs:
  multiscale:
    task: ffn
    steps: 10300
    batch_size: 3
    workers: 2
    model: {network: multiscale, fov: [25, 25, 25], deltas: [6, 6, 6]}
    # A network trained this briefly is too cautious: it misses half of each object.
    loss: {object_weight: 3}
    sampling: {max_passes: 4, move_threshold: 0.7}
    optimizer: {learning_rate: 1.5e-3, average_decay: 0.998}
    records: {keep_recent: 2}
