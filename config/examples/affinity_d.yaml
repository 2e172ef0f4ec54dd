# Pipeline D: made for dendritic spines, with same padding and positive offsets. The steps are ours.
volumes:
  - {name: a, role: train, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "0:84,:,:"}
  - {name: b, role: validation, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "84:100,:,:"}
runs:
  spines:
    task: affinity
    steps: 100000
    batch_size: 1
    model:
      features: 16
      growth: 5
      pools: [[2, 2, 2], [2, 2, 2]]
      padding: same
      upsampling: resize
      fov: [8, 96, 96]
      neighborhood: [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    augment:
      permute: [y, x]
      elastic: {spacing: [2, 10, 10], jitter: [0, 0.5, 0.5], rotation: [0, 180]}
    loss: {name: bce, grow_boundary: 0, balance: none}
    optimizer: {learning_rate: 1.0e-3, clip_global_norm: 0}
    schedule: {decay: none, warmup_steps: 0}
    records: {checkpoint_steps: 10000, keep_recent: null, snapshot_steps: 500}
