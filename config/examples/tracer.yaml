# The 2-D tracer on generated images of thin, branching neurites.
volumes:
  - {name: a, role: train, image: "results/example/tracer_train.h5:raw", labels: "results/example/tracer_train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/tracer_validation.h5:raw", labels: "results/example/tracer_validation.h5:labels", voxel_size: 10}
partitions: {min_size: 100}
runs:
  plain:
    steps: 1000
    model: &tracer {network: tracer, fov: [1, 33, 33], deltas: [0, 8, 8], depth: 5, features: 16}
    optimizer: {learning_rate: 2.0e-3}
  adversarial:
    steps: 1000
    model: {<<: *tracer, attention_block: 3}
    optimizer: {learning_rate: 2.0e-3}
    loss: {name: patchgan_sce, adversary: {update_every: 5, smooth_labels: true}}
