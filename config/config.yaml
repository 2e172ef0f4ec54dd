# The embedded example. Its volumes are generated from a seed, and nothing is downloaded.
volumes:
  - {name: a, role: train, image: "results/example/train.h5:raw", labels: "results/example/train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/validation.h5:raw", labels: "results/example/validation.h5:labels", voxel_size: 10}
  - {name: c, role: test, image: "results/example/test.h5:raw", labels: "results/example/test.h5:labels", voxel_size: 10}
runs:
  demo:
    task: ffn
    steps: 3400
    batch_size: 4
    workers: 2
    model: {network: multiscale, fov: [17, 17, 17], deltas: [4, 4, 4]}
    loss: {object_weight: 2.5}
    sampling: {max_passes: 6}
    optimizer: {learning_rate: 2.0e-3}
    records: {checkpoint_steps: 1700}
partitions:
  min_size: 1000
coordinates:
  max_per_class: 2000
