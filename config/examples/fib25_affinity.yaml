# Affinities on the FIB-25 training sample, split as in fib25_ffn.yaml and sized for two CPU cores.
# docs/credits.md says where to get the volume.
volumes:
  - {name: upper, role: train, image: "data/fib25/training_sample2.h5:raw", labels: "data/fib25/training_sample2.h5:labels", box: "0:160,:,:"}
  - {name: lower, role: validation, image: "data/fib25/training_sample2.h5:raw", labels: "data/fib25/training_sample2.h5:labels", box: "160:250,:,:"}
runs:
  affinities:
    task: affinity
    steps: 5200
    batch_size: 1
    workers: 2
    model: {features: 16, growth: 2, pools: [2, 2, 2], padding: same, fov: [40, 40, 40], norm: batch}
    augment: {intensity: {}}
    loss: {name: bce, balance_clip: 0.25}
    optimizer: {learning_rate: 3.0e-3}
    records: {checkpoint_seconds: 0, checkpoint_steps: 400, keep_recent: 4}
    segmentation: {tile: [96, 128, 128], context: 16, seed_radius: 4}
