# Pipeline E: the 2-D baseline on a stack of images, with no augmentation. The steps are ours.
volumes:
  - {name: a, role: train, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "0:84,:,:"}
  - {name: b, role: validation, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "84:100,:,:"}
runs:
  baseline:
    task: affinity
    steps: 100000
    batch_size: 10
    model:
      features: 12
      growth: 5
      pools: [[1, 2, 2], [1, 2, 2], [1, 2, 2]]
      upsampling: resize
      fov: [1, 100, 100]
      label_size: [1, 8, 8]
      neighborhood: [[0, 1, 0], [0, 0, 1]]
    augment: {permute: [], reflect: []}
    loss: {name: mse, grow_boundary: 0, balance: none}
    optimizer: {name: radam, learning_rate: 1.0e-5, clip_global_norm: 0}
    schedule: {decay: none, warmup_steps: 0}
    records: {checkpoint_steps: 2000, keep_recent: null, snapshot_steps: 100, pipeline_steps: 100}
