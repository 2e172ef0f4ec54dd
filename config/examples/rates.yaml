# Scaling, warm-up and decay. The rate of each step is in each run's curve.csv.
volumes:
  - {name: a, role: train, image: "results/example/train.h5:raw", labels: "results/example/train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/validation.h5:raw", labels: "results/example/validation.h5:labels", voxel_size: 10}
partitions: {min_size: 1000}
runs:
  smooth:
    steps: 500
    model: {network: multiscale, fov: 17}
    optimizer: {learning_rate: 5.0e-4}
    schedule: {scaling: linear_batch, warmup_steps: 50, decay: exponential, decay_factor: 0.1, decay_steps: 500}
  staircase:
    steps: 500
    model: {network: multiscale, fov: 17}
    schedule: {scaling: sqrt_batch, warmup: hold, warmup_steps: 50, decay: staircase, decay_factor: 0.5, decay_steps: 150}
