# Validation while training, an early stop, and three things to do with the trained model.
volumes:
  - {name: a, role: train, image: "results/example/train.h5:raw", labels: "results/example/train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/validation.h5:raw", labels: "results/example/validation.h5:labels", voxel_size: 10}
partitions: {min_size: 1000}
runs:
  base:
    steps: 1000
    model: {network: multiscale, fov: 17, norm: batch}
    schedule: {early_stop: {score: 0.9}}
    records: {validation_steps: 250, checkpoint_steps: 250}
  fine_tuned:
    init_from: base
    steps: 200
    optimizer: {learning_rate: 1.0e-4}
  topped_up:
    init_from: base
    steps: 100
    optimizer: {trainable: norm_statistics}
  adaptive: # evaluation only
    init_from: base
    steps: 0
    model: {adaptive_norm: true}
