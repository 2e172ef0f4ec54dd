# What training writes. Look at it with `tensorboard --logdir results/runs`.
volumes:
  - {name: a, role: train, image: "results/example/train.h5:raw", labels: "results/example/train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/validation.h5:raw", labels: "results/example/validation.h5:labels", voxel_size: 10}
partitions: {min_size: 1000}
runs:
  recorded:
    steps: 500
    model: {network: multiscale, fov: 17}
    records:
      curve_steps: 25
      summary_steps: 100
      summary_seconds: 0
      checkpoint_seconds: 30
      keep_recent: 2
      keep_every_hours: 0.25
      profile_steps: [6, 8]
