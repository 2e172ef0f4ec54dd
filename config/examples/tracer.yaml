# The 2-D tracer on generated images of thin, branching neurites.
volumes:
  - {name: a, role: train, image: "results/example/tracer_train.h5:raw", labels: "results/example/tracer_train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/tracer_validation.h5:raw", labels: "results/example/tracer_validation.h5:labels", voxel_size: 10}
partitions: {min_size: 100}
runs:
  plain: &plain
    steps: 1500
    model: &tracer {network: tracer, fov: [1, 33, 33], deltas: [0, 8, 8], depth: 5, features: 16}
    # A neurite is a small part of its patch, and a short training would stay too cautious.
    loss: {object_weight: 5}
    sampling: {max_passes: 5}
    optimizer: {learning_rate: 2.0e-3}
  adversarial:
    <<: *plain
    model: {<<: *tracer, attention_block: 3}
    loss: {name: patchgan_sce, object_weight: 5, adversary: {update_every: 5, smooth_labels: true}}
