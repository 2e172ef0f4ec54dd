# Pipeline A: 3-D EM, with the network of the CREMI example. It needs a GPU. The steps are ours.
volumes:
  - {name: a, role: train, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "0:84,:,:"}
  - {name: b, role: validation, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "84:100,:,:"}
runs:
  em:
    task: affinity
    steps: 200000
    batch_size: 1
    model: {features: 6, growth: 4, pools: [[1, 3, 3], [1, 3, 3], [1, 3, 3]], fov: [84, 268, 268]}
    augment:
      permute: [y, x]
      elastic: {spacing: 8, jitter: [0, 2, 2], rotation: [0, 90], prob_slip: 0.05, prob_shift: 0.05, max_misalign: 25}
      intensity: {scale: [0.9, 1.1], shift: [-0.1, 0.1], per_section: true}
    loss: {name: mse, grow_boundary: 3, grow_in_plane: true}
    optimizer: {learning_rate: 5.0e-5, beta1: 0.95, clip_global_norm: 0}
    schedule: {decay: none, warmup_steps: 0}
    backend: {loaders: 5, prefetch: 10}
    records: {checkpoint_steps: 10000, keep_recent: null, snapshot_steps: 1000, pipeline_steps: 1000}
    segmentation: {tile: [92, 108, 108]}
